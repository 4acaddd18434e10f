/* Reads the CPU quota of this process's cgroup, which caps the default number of threads. */
#pragma once

/* The tightest CPU quota on this process's cgroup and its ancestors, v1 or v2, rounded up to whole
 * CPUs; 0 if there is none. `root` is put before /proc and /sys, and is "" outside tests. */
int tw_cgroup_cpu_quota(const char *root);
