#include "common/version.h"

const char *lockstep_version(void)
{
    return LOCKSTEP_VERSION;
}

const char *lockstep_link_version(void)
{
    return LOCKSTEP_VERSION " (link " LOCKSTEP_LINK_REVISION ")";
}
