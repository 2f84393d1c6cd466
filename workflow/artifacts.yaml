# The runs behind each tidy table, as EXPERIMENT or EXPERIMENT/GROUP.
tidy:
  throughput: [profiling/throughput]
  memory: [profiling/memory]
  memory_ranks: [profiling/memory_scaling]
  projected: [profiling/memory_scaling]
  levels: [profiling/memory_timeline]
  level_passes: [profiling/memory_timeline]
  bandwidth: [profiling/bandwidth]
  scaling: [profiling/scaling]
  frontier: [profiling/frontier]
  passes: [profiling/timeline]
  breakdown: [profiling/timeline]
  simulated: [profiling/scaling]
  training: [training]
  curves: [training]
  errors: [actv_err]
  sample_errors: [actv_err/stages]
  runs: [training, profiling, actv_err]
  site: [check]
  cost: [training, profiling, actv_err]

# The tidy tables that scripts/plot_NAME.py reads.
figures:
  throughput: [throughput]
  memory: [memory]
  memory_ranks: [memory_ranks, projected]
  memory_timeline: [levels, level_passes]
  scaling: [scaling, simulated]
  frontier: [frontier]
  expansion: [frontier]
  bandwidth: [bandwidth]
  timeline: [passes]
  breakdown: [breakdown]
  schedules: []
  training: [curves]
  activation_error: [errors]
  gradient_error: [errors]
  stage_error: [sample_errors]

# The tidy tables that scripts/tabulate_NAME.py reads. Only a rehearsal has the last two.
tables:
  models: [training]
  accuracy: [training]
  performance: [frontier]
  traffic: [frontier]
  environment: [runs]
  claims: [memory, errors, training, throughput]
  site: [site]
  cost: [site, cost]

# Further tidy tables that an artifact reads if the scale has them.
optional:
  claims: [memory_ranks, frontier]
