#include "common/progress.h"

_Thread_local atomic_bool progress_made;
