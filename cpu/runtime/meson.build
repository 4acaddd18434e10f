sources += files(
  'cgroup.c',
  'listener.c',
  'migrate.c',
  'pinning.c',
  'preemption.c',
  'scratch.c',
  'spinning_team.c',
  'threads.c',
  'topology.c',
  'work_stealing.c',
)
if openmp.found()
  sources += files('forked.c', 'headroom.c', 'region.c')
endif
