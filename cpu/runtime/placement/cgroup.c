#include "cpu/runtime/placement/cgroup.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first two numbers of a file. What is missing, or is "max", reads as 0. */
typedef struct numbers {
    long long first, second;
} numbers;

static numbers read_numbers(const char *folder, const char *name) {
    char path[PATH_MAX], text[64] = "";
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return (numbers){0};
    FILE *file = fopen(path, "re");
    if (!file)
        return (numbers){0};
    numbers found = {0};
    if (fgets(text, sizeof text, file)) {
        char *rest;
        found.first = strtoll(text, &rest, 10);
        found.second = strtoll(rest, NULL, 10);
    }
    fclose(file);
    return found;
}

static int folder_quota(const char *folder) {
    numbers limit = read_numbers(folder, "cpu.max"); /* microseconds allowed, and per what period */
    if (limit.first <= 0)
        limit = (numbers){read_numbers(folder, "cpu.cfs_quota_us").first,
                          read_numbers(folder, "cpu.cfs_period_us").first};
    if (limit.first <= 0 || limit.second <= 0)
        return 0;
    const long long cpus = (limit.first - 1) / limit.second + 1;
    return cpus < INT_MAX ? (int)cpus : INT_MAX;
}

static int tighter(int a, int b) {
    return a && (!b || a < b) ? a : b;
}

/* In a container the group's own folder may be mounted as the root; the walk up finds that too. */
static int hierarchy_quota(const char *root, const char *mount, const char *group) {
    char folder[PATH_MAX];
    const size_t top = strlen(root) + strlen(mount);
    if (snprintf(folder, sizeof folder, "%s%s%s", root, mount, group) >= (int)sizeof folder)
        return 0;
    int quota = folder_quota(folder);
    for (char *slash; (slash = strrchr(folder + top, '/'));) {
        *slash = '\0';
        quota = tighter(quota, folder_quota(folder));
    }
    return quota;
}

static bool lists_cpu(char *controllers) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0)
            return true;
    return false;
}

int tw_cgroup_cpu_quota(const char *root) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file)
        return 0;
    int quota = 0;
    while (fgets(line, sizeof line, file)) { /* "id:controllers:/group"; v2 has no controllers */
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (group && !*controllers)
            quota = tighter(quota, hierarchy_quota(root, "/sys/fs/cgroup", group));
        else if (group && lists_cpu(controllers))
            quota = tighter(quota, hierarchy_quota(root, "/sys/fs/cgroup/cpu", group));
    }
    fclose(file);
    return quota;
}
