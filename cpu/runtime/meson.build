sources += files(
  'listener.c',
  'placement/cgroup.c',
  'placement/migrate.c',
  'placement/pinning.c',
  'placement/topology.c',
  'preemption.c',
  'scratch.c',
  'spinning_team.c',
  'threads.c',
  'work_stealing.c',
)
if openmp.found()
  sources += files('forked.c', 'headroom.c', 'region.c')
endif
