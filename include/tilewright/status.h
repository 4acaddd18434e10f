/* Statuses, error messages and the library's version. */
#ifndef TILEWRIGHT_STATUS_H
#define TILEWRIGHT_STATUS_H

#ifdef __cplusplus
#define TW_API extern "C" __attribute__((visibility("default")))
#else
#define TW_API extern __attribute__((visibility("default")))
#endif

typedef enum tw_status {
    TW_OK = 0,
    TW_INVALID_ARGUMENT = 1, /* The call is wrong. */
    TW_UNSUPPORTED = 2,      /* It makes sense, but is past a limit of this build or machine. */
    TW_OUT_OF_MEMORY = 3,
    TW_DEVICE_ERROR = 4
} tw_status;

/* Why this thread's latest failed call failed: the argument, what was expected and what came.
 * Never NULL. The text stays until the thread's next failure. */
TW_API const char *tw_last_error(void);

/* "major.minor.patch" */
TW_API const char *tw_version(void);

#endif
