#pragma once

/* Such as "0.1.0". */
const char *lockstep_version(void);

/* The same with a hash of the link's formats, which tells apart builds that could not work together. */
const char *lockstep_link_version(void);
