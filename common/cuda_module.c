/* Loads the CUDA backend, a module of its own so that the core needs nothing of CUDA. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/stack.h"
#include "config.h"
#include "fingerprint.h"

#define MODULE "libtilewright_cuda.so"

/* Looks for the module beside this library, and then on the library path. */
static void *open_module(void) {
    Dl_info self;
    char path[PATH_MAX] = "";
    if (dladdr(&tw_cpu_backend, &self) && self.dli_fname[0] == '/') {
        const int folder = (int)(strrchr(self.dli_fname, '/') - self.dli_fname);
        snprintf(path, sizeof path, "%.*s/" MODULE, folder, self.dli_fname);
    }
    return dlopen(access(path, F_OK) == 0 ? path : MODULE, RTLD_NOW | RTLD_LOCAL);
}

static tw_status report_earlier_fault(tw_device_fault found) {
    return tw_report_device_fault(
        &found, ". That was in an earlier op on this GPU; neither it nor this one ran");
}

/* The module stays loaded. A program with the static library finds it on the library path. */
tw_status tw_load_cuda_backend(const tw_backend **backend) {
    if (!TW_HAVE_CUDA)
        return TW_FAIL(TW_UNSUPPORTED, "device: this library was built without CUDA");
    void *module = open_module();
    if (!module)
        return TW_FAIL(TW_UNSUPPORTED, "device: cannot load the CUDA backend: %s", dlerror());
    tw_module_entry *entry = (tw_module_entry *)dlsym(module, "tw_cuda_backend_v1");
    *backend = entry ? entry(TW_FINGERPRINT, tw_set_error, report_earlier_fault, tw_call_with_stack)
                     : NULL;
    if (!*backend)
        return TW_FAIL(TW_UNSUPPORTED,
                       "device: " MODULE " is from another build than this library; install both "
                       "from one");
    return TW_OK;
}
