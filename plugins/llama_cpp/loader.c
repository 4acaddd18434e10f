/* A library of its own, for LD_PRELOAD, which loads the plug-in that lies beside it.
 *
 * Most of llama.cpp's programs ignore GGML_BACKEND_PATH if their CPU backend is linked in. Options
 * such as --override-tensor make them read it, but also turn off --fit. So this wraps the two
 * functions that a program starts with, and loads the plug-in once ggml's own backends are there.
 *
 * Child processes inherit LD_PRELOAD. So this needs only libc, and does nothing in other programs.
 */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

__attribute__((visibility("default"))) void llama_backend_init(void);
__attribute__((visibility("default"))) void ggml_backend_load_all(void);

static void give_up(const char *reason, const char *detail) {
    fprintf(stderr, "tilewright: leaving llama.cpp as it is, since %s (%s)\n", reason, detail);
}

static void load_plugin(void) {
    static bool has_run;
    if (has_run)
        return;
    has_run = true;
    void *plugin = dlopen("$ORIGIN/libtilewright_llama.so", RTLD_NOW);
    void *(*start)(void) = plugin ? dlsym(plugin, "ggml_backend_init") : NULL;
    if (start)
        start();
    else
        give_up("the plug-in does not load into it", dlerror());
}

/* RTLD_NEXT misses a llama.cpp that was opened privately, as by Python. The return address is no
 * guide to it either, since llama_backend_init ends in a tail call. So each library is asked. */
static void call_original(const char *name) {
    void (*original)(void) = dlsym(RTLD_NEXT, name);
    Dl_info own, found;
    struct link_map *library = NULL;
    dladdr1((void *)call_original, &own, (void **)&library, RTLD_DL_LINKMAP);
    for (; !original && library; library = library->l_next) {
        void *handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
        void *function = handle ? dlsym(handle, name) : NULL;
        if (function && dladdr(function, &found) && found.dli_fbase != own.dli_fbase)
            original = function;
        if (handle)
            dlclose(handle);
    }
    if (original)
        original();
}

void llama_backend_init(void) {
    call_original(__func__);
    load_plugin();
}

void ggml_backend_load_all(void) {
    call_original(__func__);
    load_plugin();
}

/* A program with its own copy of llama.cpp never calls the functions above. */
__attribute__((constructor)) static void report_static_linking(void) {
    if (strncmp(program_invocation_short_name, "llama", strlen("llama")) == 0 &&
        !dlsym(RTLD_DEFAULT, "ggml_version"))
        give_up("it is linked statically", "build it with -DBUILD_SHARED_LIBS=ON");
}
