#pragma once

/* The conformance suite on a real GPU, with graphs and without. As conformance_main. */
int gpu_conformance_main(int argc, char **argv);
