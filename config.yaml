# What runs. docs/workflow.md explains the scales' keys; profiles/slurm/site.yaml says where.
format_version: 1
scale: quick     # quick, cpu, long-context, gpu or paper; reference draws the shipped results
compare:         # a second scale to set beside it, such as reference
rehearse: false  # true tries each kind of launch for a few steps, in results/rehearsal/

# The thresholds of the claims table.
claims:
  memory_growth: 0.10
  gradient_error: 0
  accuracy_drop: 0.02
  language_loss_rise: 0.03
  throughput_share: 0.60
  rivals_growth: 0.25
  budget_speedup: 1.0
  context_gain: 1.05  # the search is exact to 3%
  context_speed: 0.9
  bubble_speedup: 1.05
  bound_share: 0.9

# Under `compare`, how far the two scales' values of a claim may lie apart and still agree.
tolerances:
  memory_growth: 0.05
  gradient_error: 0
  accuracy_drop: 0.02
  language_loss_rise: 0.03
  throughput_share: 0.15
  rivals_growth: 0.15
  budget_speedup: 0.25
  context_gain: 0.1
  context_speed: 0.2
  bubble_speedup: 0.05
  bound_share: 0.05

# Assumptions of the simulated curves in the figures scaling and memory_ranks, which have limits of their own.
# A scale may override them.
simulation:
  most_ranks: 1024
  latency: 1e-4   # seconds
  bandwidth: 2e9  # bytes a second
  memory: 1GiB    # a rank, for the deepest model that fits

# Texts that a group picks with `corpus`. A rule fits a byte-pair encoding to each, and tokenises it.
corpora:
  language-reference: {vocabulary: 1024, texts: data/language-reference.txt}  # the prose of Python's help()
  docstrings: {vocabulary: 4096, texts: data/docstrings.txt}                  # of NumPy, SciPy and scikit-learn
  # FineWeb-Edu (Penedo et al., 2024; ODC-By 1.0), in files of about 2 GB. The site's tokens_dir replaces it.
  fineweb-edu-small:
    vocabulary: 32768
    texts: &first https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu/resolve/main/sample/10BT/000_00000.parquet
  fineweb-edu:
    vocabulary: 32768
    texts:
      - *first
      - https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu/resolve/main/sample/10BT/001_00000.parquet
      - https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu/resolve/main/sample/10BT/002_00000.parquet
      - https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu/resolve/main/sample/10BT/003_00000.parquet

# Bundles of settings that a group picks with `method`. `ordinary` takes the model's ordinary twin.
methods:
  store: {ordinary: true, activations: store}
  checkpoint: {ordinary: true, activations: checkpoint}
  nested: {ordinary: true, activations: nested}
  offload: {ordinary: true, activations: offload}
  reversible-store: {activations: store}
  reverse-float: {activations: reverse, stream: fp32}
  reverse-stage: {activations: reverse-stage}
  reverse: {activations: reverse}
  auto: {activations: auto, schedule: auto}
  torch-store: {ordinary: true, activations: store, engine: torch}
  torch-checkpoint: {ordinary: true, activations: checkpoint, engine: torch}
  torch-selective: {ordinary: true, activations: selective, engine: torch}
  torch-nested: {ordinary: true, activations: nested, engine: torch}
  torch-offloaded: {ordinary: true, activations: offloaded, engine: torch}
  deepspeed: {ordinary: true, activations: checkpoint, engine: deepspeed}  # after `make install-peers`
  data-parallel: {ordinary: true, activations: store, par_mode: dp}
  ddp: {ordinary: true, activations: store, par_mode: ddp}
  ddp-checkpoint: {ordinary: true, activations: checkpoint, par_mode: ddp}
  fsdp: {ordinary: true, activations: checkpoint, par_mode: fsdp}

scales:
  quick:
    fit: true
    simulation: {most_ranks: 64}
    training:
      vision:
        settings: {ranks: 2, model: revvit-tiny, dataset: digits, patch: 4, batch_size: 128, num_microbatches: 2,
                   steps: 64, lr: 4e-3, eval_every: 16, checkpoint_every: 16, keep_checkpoints: 4}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2]}
          - {method: [reversible-store, reverse-float], seed: 0}
        together: [method, seed]
      language:  # uncut, which takes half the time and changes only the rounding
        settings: {model: revllama-tiny, corpus: language-reference, context: 32, batch_size: 16, num_microbatches: 1,
                   steps: 60, lr: 6e-3, eval_every: 20, eval_samples: 128}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2]}
          - {method: [reversible-store, reverse-float], seed: 0}
        together: [method, seed]
    profiling:
      throughput:
        settings: {ranks: 2, model: revvit-mini, depth: 4, patch: 1, microbatch_size: 4, measure: time, steps: 8}
        sweep:
          - {schedule: 1f1b, num_microbatches: [2, 4, 8],
             method: &five [store, checkpoint, reverse, torch-store, torch-checkpoint]}
          - {schedule: interleaved, num_microbatches: [2, 4], method: *five}
          - {method: data-parallel, num_microbatches: [2, 4, 8]}
        together: [schedule, num_microbatches, method]
        alternate: true
      memory:
        settings: {model: revvit-tiny, depth: 6, patch: 1, microbatch_size: 4, num_microbatches: 4, measure: memory}
        sweep:
          - {series: microbatches, method: [store, checkpoint, reverse], ranks: 3, num_microbatches: [4, 12]}
          - {series: blocks, method: [store, checkpoint, reverse], ranks: 3, depth: [6, 18]}
          - {series: ranks, method: [store, checkpoint, reverse], ranks: [3, 4], depth: 12}
        together: [series, method, num_microbatches, depth]
      memory_scaling:
        settings: {model: revvit-tiny, patch: 1, microbatch_size: 2, measure: memory}
        sweep:
          - {ranks: 4, depth: 8, num_microbatches: 4, method: &four [store, checkpoint, reverse-stage, reverse],
             measure: "memory,prediction"}
          - {ranks: 8, depth: 16, num_microbatches: 8, method: *four}
          - {ranks: 16, depth: 32, num_microbatches: 16, method: *four}
        together: [depth, num_microbatches, method]
      memory_timeline:
        settings: {ranks: 3, model: revvit-tiny, depth: 18, patch: 1, microbatch_size: 8, num_microbatches: 4,
                   measure: [levels, prediction], warmup_steps: 0}
        sweep: {method: [checkpoint, reverse]}
        together: method
      scaling:
        settings: {model: revvit-mini, patch: 1, microbatch_size: 4, measure: [time, memory], steps: 5}
        sweep:
          - {ranks: 1, depth: [3, 6], num_microbatches: 1, method: [store, checkpoint, reverse]}
          - {ranks: 2, depth: [6, 12], num_microbatches: 2, method: [store, checkpoint, reverse]}
        together: [depth, num_microbatches, method]
        alternate: true
      bubble:
        settings: {method: reverse, model: revvit-mini, patch: 1, microbatch_size: 2, measure: time, steps: 5}
        sweep:
          - {ranks: 1, depth: 2, num_microbatches: 3}
          - {ranks: 2, depth: 4, num_microbatches: 6, schedule: &schedules [1f1b, interleaved, zb-v, tapered-v]}
        together: [depth, num_microbatches, schedule]
        alternate: true
      emulated:  # a rank has 2 blocks and 3 microbatches, the fewest that tapered-v is made for
        settings: &emulated {method: reverse, model: revvit-tiny, width: 32, heads: 1, patch: 1, microbatch_size: 1,
                             emulate: 0.01, measure: time, steps: 1}
        sweep:
          - {ranks: 4, depth: 8, num_microbatches: 12, schedule: *schedules, measure: "time,memory,prediction"}
          - {ranks: 16, depth: 32, num_microbatches: 48, schedule: [interleaved, zb-v]}
          - {ranks: 16, depth: 32, num_microbatches: 48, schedule: [1f1b, tapered-v], steps: 3}
        together: [depth, num_microbatches, schedule, measure, steps]
        alternate: true
      frontier:
        settings: {ranks: 2, model: revgpt-tiny, tied: false, depth: 12, width: 32, heads: 1, context: 256, batch_size: 8,
                   num_microbatches: auto, measure: [time, memory], warmup_steps: 0, steps: 6}
        sweep:
          - {method: [torch-store, torch-checkpoint, torch-nested, reverse], num_microbatches: [2, 4, 8]}
          - {method: ddp, num_microbatches: 8}
          - {method: auto, total_memory: [3.2MiB, 10MiB]}
        together: [method, num_microbatches, total_memory]
        alternate: true
      context:
        settings: {ranks: 2, model: revllama-tiny, corpus: language-reference, vocabulary: 8192, tied: false, width: 32,
                   heads: 1, loss_chunk: 32, partition: even, context: 64, microbatch_size: 1, num_microbatches: 2,
                   measure: [time, context], context_budget: 11MiB, steps: 4}
        sweep: {depth: [8, 16], method: [torch-checkpoint, torch-nested, nested, reverse]}
        together: [depth, method]
        alternate: true
      bandwidth:
        settings: {ranks: 2, model: revvit-tiny, depth: 18, patch: 1, microbatch_size: 4, num_microbatches: 4,
                   measure: bandwidth, warmup_steps: 0}
        sweep: [{method: [checkpoint, reverse]}, {method: auto, memory_budget: 2.25MiB}]
        together: [method, memory_budget]
      timeline:
        settings: {ranks: 2, model: revvit-mini, patch: 1, microbatch_size: 4, num_microbatches: 4, measure: trace}
        sweep:
          - {schedule: 1f1b, method: [store, checkpoint]}
          - {schedule: [1f1b, gpipe, interleaved, zb-h1], method: reverse}
        together: [schedule, method]
    actv_err:
      initial:
        settings: {model: revvit-tiny, patch: 4, batch_size: 8, num_microbatches: 1}
        sweep: {depth: [4, 12, 48], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      large-weights:
        settings: {model: revvit-tiny, patch: 4, batch_size: 8, num_microbatches: 1, weight_scale: 4}
        sweep: {depth: [4, 24], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      stages:
        settings: {ranks: 4, model: revvit-tiny, depth: 16, patch: 4, batch_size: 16, num_microbatches: 1,
                   precision: bf16}
        sweep: {weight_scale: [1, 4], stream: [exact, fp64, fp32, bf16]}
        together: [weight_scale, stream]
      trained:
        settings: {model: revvit-tiny, patch: 4, batch_size: 8, num_microbatches: 1, weights_of: vision-reverse-seed0}
        sweep: {precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [precision, stream]

  cpu:
    fit: true
    training:
      vision:
        settings: {ranks: 2, model: revvit-tiny, dataset: fashion-mnist, batch_size: 256, num_microbatches: 2,
                   steps: 236, lr: 4e-3, eval_every: 59, eval_samples: 5000, checkpoint_every: 59, keep_checkpoints: 4}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2, 3]}
          - {method: [reversible-store, reverse-float], seed: 0}
      language:
        settings: {ranks: 2, model: revllama-tiny, corpus: docstrings, context: 64, batch_size: 16, num_microbatches: 2,
                   steps: 400, lr: 6e-3, eval_every: 100, eval_samples: 512}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2, 3]}
          - {method: [reversible-store, reverse-float], seed: 0}
    profiling:
      throughput:
        settings: {ranks: 2, model: revvit-mini, dataset: fashion-mnist, patch: 4, microbatch_size: 8,
                   measure: time, steps: 20}
        sweep:
          - {schedule: [1f1b, interleaved], num_microbatches: [2, 4, 8],
             method: [store, checkpoint, reverse, torch-store, torch-checkpoint]}
          - {schedule: zb-v, num_microbatches: [2, 4, 8], method: [store, checkpoint, reverse, torch-store]}
          - {method: data-parallel, num_microbatches: [2, 4, 8]}
        together: [schedule, num_microbatches, method]
        alternate: true
      memory:
        settings: {ranks: 3, model: revvit-mini, dataset: fashion-mnist, depth: 6, patch: 4, microbatch_size: 8,
                   num_microbatches: 6, measure: memory}
        sweep:
          - {series: microbatches, method: [store, checkpoint, reverse], num_microbatches: [6, 12, 24, 48]}
          - {series: blocks, method: [store, checkpoint, reverse], depth: [6, 12, 24, 60]}
          - {series: ranks, method: [store, checkpoint, reverse], ranks: [2, 3, 4, 6], depth: 12}
        together: [series, method, num_microbatches, depth]
      memory_scaling:
        settings: {model: revvit-tiny, dataset: fashion-mnist, patch: 4, microbatch_size: 8,
                   measure: [memory, prediction]}
        sweep:
          - {ranks: 2, depth: 8, num_microbatches: 2, method: *four}
          - {ranks: 4, depth: 16, num_microbatches: 4, method: *four}
          - {ranks: 8, depth: 32, num_microbatches: 8, method: *four}
          - {ranks: 16, depth: 64, num_microbatches: 16, method: *four}
        together: [depth, num_microbatches, method]
      memory_timeline:
        settings: {ranks: 3, model: revvit-tiny, dataset: fashion-mnist, depth: 36, patch: 4, microbatch_size: 32,
                   num_microbatches: 6, measure: [levels, prediction]}
        sweep: {method: [checkpoint, reverse]}
        together: method
      scaling:
        settings: {model: revvit-mini, dataset: fashion-mnist, patch: 4, microbatch_size: 8,
                   measure: [time, memory], steps: 14}
        sweep:
          - {ranks: 1, depth: [4, 8], num_microbatches: 4, method: [store, checkpoint, reverse]}
          - {ranks: 2, depth: [8, 16], num_microbatches: 8, method: [store, checkpoint, reverse]}
        together: [depth, num_microbatches, method]
        alternate: true
      bubble:
        settings: {method: reverse, model: revvit-mini, dataset: fashion-mnist, patch: 4, microbatch_size: 16,
                   measure: time, steps: 30}
        sweep:
          - {ranks: 1, depth: 2, num_microbatches: 3}
          - {ranks: 2, depth: 4, num_microbatches: 6, schedule: *schedules}
        together: [depth, num_microbatches, schedule]
        alternate: true
      emulated: &emulated-in-full
        settings: {<<: *emulated, emulate: 0.016, measure: [time, memory], steps: 3}
        sweep:
          - {ranks: 4, depth: 8, num_microbatches: 12, schedule: *schedules, measure: "time,memory,prediction"}
          - {ranks: 8, depth: 16, num_microbatches: 24, schedule: *schedules}
          - {ranks: 16, depth: 32, num_microbatches: 48, schedule: *schedules}
        together: [depth, num_microbatches, schedule, measure]
        alternate: true
      frontier:
        settings: {ranks: 2, model: revgpt-tiny, tied: false, depth: 24, width: 32, heads: 1, context: 512, batch_size: 12,
                   num_microbatches: auto, measure: [time, memory], warmup_steps: 0, steps: 18}
        sweep:
          - {method: [torch-store, torch-checkpoint, torch-nested, reverse], num_microbatches: [3, 6, 12]}
          - {method: torch-checkpoint, num_microbatches: 6, schedule: interleaved}
          - {method: ddp-checkpoint, num_microbatches: [4, 12]}
          - {method: ddp, num_microbatches: 12}
          - {method: auto, total_memory: [5.5MiB, 7MiB, 16MiB, 40MiB]}
        together: [method, num_microbatches, schedule, total_memory]
        alternate: true
      context:
        settings: {ranks: 2, model: revllama-tiny, corpus: docstrings, vocabulary: 32000, tied: false, loss_chunk: 32,
                   partition: even, context: 256, microbatch_size: 1, num_microbatches: 2, measure: [time, context],
                   context_budget: 76MiB, steps: 16}
        sweep: {depth: [8, 16, 32], method: [torch-checkpoint, torch-nested, store, checkpoint, nested, reverse]}
        together: method
        alternate: true
      bandwidth:
        settings: {ranks: 2, model: revvit-mini, dataset: fashion-mnist, depth: 32, patch: 4, microbatch_size: 4,
                   num_microbatches: 8, measure: bandwidth, warmup_steps: 0}
        sweep: [{method: [checkpoint, reverse]}, {method: auto, memory_budget: 4MiB}]
        together: [method, memory_budget]
      timeline:
        settings: {ranks: 2, model: revvit-mini, dataset: fashion-mnist, patch: 4, microbatch_size: 32,
                   num_microbatches: 6, measure: trace, warmup_steps: 4}
        sweep:
          - {schedule: 1f1b, method: [store, checkpoint]}
          - {schedule: [1f1b, gpipe, interleaved, zb-h1], method: reverse}
        together: [schedule, method]
    actv_err:
      initial:
        settings: {model: revvit-tiny, dataset: fashion-mnist, batch_size: 8, num_microbatches: 1}
        sweep: {depth: [4, 12, 48, 96], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      large-weights:
        settings: {model: revvit-tiny, dataset: fashion-mnist, batch_size: 8, num_microbatches: 1, weight_scale: 4}
        sweep: {depth: [4, 12, 48], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      stages:
        settings: {ranks: 8, model: revvit-tiny, dataset: fashion-mnist, depth: 24, batch_size: 64,
                   num_microbatches: 1, precision: bf16}
        sweep: {weight_scale: [1, 4], stream: [exact, fp64, fp32, bf16]}
        together: [weight_scale, stream]
      trained:
        settings: {model: revvit-tiny, dataset: fashion-mnist, batch_size: 8, num_microbatches: 1,
                   weights_of: vision-reverse-seed0}
        sweep: {precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [precision, stream]

  # The frontier alone, with a context twice as long as at the scale cpu.
  long-context:
    profiling:
      frontier:
        settings: {ranks: 2, model: revgpt-tiny, tied: false, depth: 32, width: 32, heads: 1, context: 1024,
                   batch_size: 8, num_microbatches: auto, measure: [time, memory], warmup_steps: 0, steps: 10}
        sweep:
          - {method: [torch-store, torch-checkpoint, torch-nested, torch-selective, fsdp, reverse], num_microbatches: 8}
          - {method: [ddp, ddp-checkpoint], num_microbatches: [4, 8]}
          - {method: auto, total_memory: [9MiB, 12MiB, 20MiB, 80MiB]}
        together: [method, num_microbatches, total_memory]
        alternate: true

  # One node. With fewer than 8 GPUs, `ranks` falls to 4 or 2, and swept ranks beyond the node are left out.
  gpu:
    needs_gpus: true
    one_node: true
    fit: true
    simulation: {latency: 1e-5, bandwidth: 25e9, memory: 32GiB}
    training:
      vision:
        settings: {ranks: 8, model: revvit-s, dataset: cifar-100, patch: 4, workers: 8, precision: bf16,
                   batch_size: 1024, num_microbatches: 8, epochs: 200, lr: 1e-3, drop_path: 0.1, mixup: 0.8,
                   cutmix: 1.0, label_smoothing: 0.1, eval_every: 977, checkpoint_every: 2442, keep_checkpoints: 4}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2]}
          - {method: [reversible-store, reverse-float], seed: 0}  # they follow reverse, so one seed is enough
      language:
        settings: {ranks: 8, model: revllama-s, corpus: fineweb-edu-small, context: 1024, precision: bf16,
                   batch_size: 192, num_microbatches: 24, steps: 2000, lr: 1e-3, weight_decay: 0.1, eval_every: 250,
                   eval_samples: 2048, checkpoint_every: 500}
        sweep:
          - {method: [store, reverse], seed: [0, 1, 2]}
          - {method: [reversible-store, reverse-float], seed: 0}
    profiling:
      # With much smaller microbatches, an H100 would finish a branch before Python has launched the next.
      throughput:
        settings: &on-a-node
          {ranks: 8, model: revvit-b, dataset: cifar-100, patch: 2, precision: bf16, depth: 32,
           microbatch_size: 96, num_microbatches: 16, measure: [time, memory], warmup_steps: 3, steps: 20}
        sweep:
          - {schedule: [1f1b, interleaved, zb-v], num_microbatches: [8, 16, 32],
             method: [store, checkpoint, reverse, torch-store]}
          - {schedule: [1f1b, interleaved], num_microbatches: [8, 16, 32], method: torch-checkpoint}
          - {method: data-parallel, num_microbatches: [8, 16, 32]}
        together: [schedule, method]
        alternate: true
      memory:
        settings: {<<: *on-a-node, microbatch_size: 32, measure: memory}
        sweep:
          - {series: microbatches, method: [store, checkpoint, reverse], num_microbatches: [8, 16, 32, 64]}
          - {series: blocks, method: [store, checkpoint, reverse], depth: [16, 32, 64, 128]}
          - {series: ranks, method: [store, checkpoint, reverse], ranks: [2, 3, 4, 6, 8], depth: 48}
        together: [method, num_microbatches, depth]
      memory_scaling:
        settings: {<<: *on-a-node, microbatch_size: 32, measure: [memory, prediction]}
        sweep:
          - {ranks: 2, depth: 8, num_microbatches: 4, method: *four}
          - {ranks: 4, depth: 16, num_microbatches: 8, method: *four}
          - {ranks: 8, depth: 32, num_microbatches: 16, method: *four}
        together: [depth, num_microbatches, method]
      memory_timeline:
        settings: {<<: *on-a-node, microbatch_size: 128, measure: [levels, prediction]}
        sweep: {method: [checkpoint, reverse]}
        together: method
      scaling:
        settings: *on-a-node
        sweep:
          - {ranks: 1, depth: [4, 8], num_microbatches: 4, method: [store, checkpoint, reverse]}
          - {ranks: 2, depth: [8, 16], num_microbatches: 8, method: [store, checkpoint, reverse]}
          - {ranks: 4, depth: [16, 32], num_microbatches: 16, method: [store, checkpoint, reverse]}
          - {ranks: 8, depth: [32, 64], num_microbatches: 32, method: [store, checkpoint, reverse]}
        together: [depth, num_microbatches, method]
        alternate: true
      bubble:
        settings: {<<: *on-a-node, method: reverse, measure: time}
        sweep:
          - {ranks: 1, depth: 2, num_microbatches: 3}
          - {ranks: 2, depth: 4, num_microbatches: 6, schedule: *schedules}
          - {ranks: 4, depth: 8, num_microbatches: 12, schedule: *schedules}
          - {ranks: 8, depth: 16, num_microbatches: 24, schedule: *schedules}
        together: [depth, num_microbatches, schedule]
        alternate: true
      emulated: *emulated-in-full
      frontier:
        settings: {<<: *on-a-node, depth: 64, batch_size: 1024, microbatch_size: null, num_microbatches: auto, steps: 10}
        sweep:
          - {method: &pipelines [torch-store, torch-checkpoint, torch-nested, torch-offloaded, reverse],
             num_microbatches: [8, 16, 32, 64]}
          - {method: [store, checkpoint, nested, offload, ddp], num_microbatches: 16}
          # The state depends on the node's GPUs, so these are for activations. The figure adds the state.
          - {method: auto, memory_budget: [1600MiB, 3GiB, 8GiB, 32GiB]}
        together: [method, num_microbatches, memory_budget]
        alternate: true
      context:  # its tokens do not matter, so it takes the corpus that needs no download
        settings: &long {ranks: 8, model: revllama-s, corpus: language-reference, vocabulary: 128256, tied: false,
                         width: 1024, heads: 8, precision: bf16, partition: even, context: 8192, microbatch_size: 1,
                         num_microbatches: 8, measure: [time, context], context_budget: 12GiB, warmup_steps: 2, steps: 10}
        sweep:
          depth: [16, 32, 64]
          method: &lean [torch-checkpoint, torch-nested, torch-offloaded, checkpoint, nested, offload, reverse]
        together: method
        alternate: true
        minutes: 90
      bandwidth:
        settings: {<<: *on-a-node, depth: 64, measure: bandwidth}
        sweep: [{method: [checkpoint, reverse]}, {method: auto, memory_budget: 3GiB}]
        together: [method, memory_budget]
      timeline:
        settings: {<<: *on-a-node, depth: 16, measure: trace}
        sweep:
          - {schedule: 1f1b, method: [store, checkpoint]}
          - {schedule: [1f1b, gpipe, interleaved, zb-h1], method: reverse}
        together: [schedule, method]
    actv_err:
      initial:
        settings: &cifar-errors {model: revvit-s, dataset: cifar-100, patch: 4, batch_size: 32, num_microbatches: 4}
        sweep: {depth: [12, 48, 192], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      large-weights:
        settings: {<<: *cifar-errors, weight_scale: 4}
        sweep: {depth: [12, 48], precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [depth, precision, stream]
      stages:
        settings: {<<: *cifar-errors, ranks: 8, depth: 24, precision: bf16}
        sweep: {weight_scale: [1, 4], stream: [exact, fp64, fp32, bf16]}
        together: [weight_scale, stream]
      trained:
        settings: {<<: *cifar-errors, weights_of: vision-reverse-seed0}
        sweep: {precision: [fp32, bf16], stream: [exact, fp64, fp32, bf16]}
        together: [precision, stream]

  paper:
    needs_gpus: true
    fit: true
    simulation: {latency: 1e-5, bandwidth: 25e9, memory: 64GiB}
    training:
      # The recipes follow SlowFast's REV_VIT_S.yaml and REV_VIT_B.yaml. L takes B's, with more drop_path.
      vision:
        settings: &imagenet
          {ranks: 8, model: revvit-s, dataset: imagenet, precision: bf16, batch_size: 1024,
           num_microbatches: 16, epochs: 300, warmup: 0.2333, lr: 1e-3, weight_decay: 0.05, drop_path: 0.1,
           augment_magnitude: 7, random_erasing: 0.25, mixup: 0.8, cutmix: 1.0, label_smoothing: 0.1,
           eval_every: 12512, checkpoint_every: 12512}
        sweep: {method: [store, reversible-store, reverse-float, reverse], seed: [0, 1, 2]}
      vision-b:
        settings: &imagenet-b
          {<<: *imagenet, model: revvit-b, drop_path: 0.2, weight_decay: 0.1, clip: 2.0, augment_magnitude: 6,
           augment_operations: 5}
        sweep: {method: [store, reverse]}
      vision-l:
        settings: {<<: *imagenet-b, model: revvit-l, drop_path: 0.4}
        sweep: {method: [store, reverse]}
      language:
        settings: {ranks: 8, model: revllama-s, corpus: fineweb-edu, context: 1024, precision: bf16,
                   batch_size: 512, num_microbatches: 32, steps: 5000, lr: 1e-3, weight_decay: 0.1, eval_every: 500,
                   eval_samples: 4096, checkpoint_every: 1250, keep_checkpoints: 4}
        sweep: {method: [store, reversible-store, reverse-float, reverse], seed: [0, 1, 2]}
    profiling:
      throughput:
        settings: &profiled
          {ranks: 8, model: revvit-l, dataset: imagenet, workers: 0, precision: bf16, depth: 48,
           microbatch_size: 64, num_microbatches: 16, measure: [time, memory], warmup_steps: 3, steps: 20}
        sweep:
          - {schedule: [1f1b, interleaved, zb-v], num_microbatches: [8, 16, 32, 64],
             method: [store, checkpoint, reverse, torch-store]}
          - {schedule: [1f1b, interleaved], num_microbatches: [8, 16, 32, 64], method: torch-checkpoint}
          - {method: data-parallel, num_microbatches: [8, 16, 32, 64]}
        together: [schedule, method]
        alternate: true
      memory:
        settings: {<<: *profiled, measure: memory}
        sweep:
          - {series: microbatches, method: [store, checkpoint, reverse], num_microbatches: [8, 16, 32, 64, 128]}
          - {series: blocks, method: [store, checkpoint, reverse], depth: [24, 48, 96, 192, 384]}
          - {series: ranks, method: [store, checkpoint, reverse], ranks: [8, 16, 32, 64], depth: 128,
             num_microbatches: 64}
      memory_scaling:
        settings: {<<: *profiled, microbatch_size: 16, measure: [memory, prediction]}
        sweep:
          - {ranks: 4, depth: 16, num_microbatches: 8, method: *four}
          - {ranks: 8, depth: 32, num_microbatches: 16, method: *four}
          - {ranks: 16, depth: 64, num_microbatches: 32, method: *four}
          - {ranks: 32, depth: 128, num_microbatches: 64, method: *four}
          - {ranks: 64, depth: 256, num_microbatches: 128, method: *four}
        together: [depth, num_microbatches, method]
      memory_timeline:
        settings: {<<: *profiled, microbatch_size: 128, measure: [levels, prediction]}
        sweep: {method: [checkpoint, reverse]}
        together: method
      scaling:
        settings: *profiled
        sweep:
          - {ranks: 8, depth: [16, 32], num_microbatches: 32, method: [store, checkpoint, reverse]}
          - {ranks: 16, depth: [32, 64], num_microbatches: 64, method: [store, checkpoint, reverse]}
          - {ranks: 32, depth: [64, 128], num_microbatches: 128, method: [store, checkpoint, reverse]}
          - {ranks: 64, depth: [128, 256], num_microbatches: 256, method: [store, checkpoint, reverse]}
        together: method
        alternate: true
      bubble:
        settings: {<<: *profiled, method: reverse, measure: time}
        sweep:
          - {ranks: 1, depth: 2, num_microbatches: 3}
          - {ranks: 8, depth: 16, num_microbatches: 24, schedule: *schedules}
          - {ranks: 16, depth: 32, num_microbatches: 48, schedule: *schedules}
          - {ranks: 32, depth: 64, num_microbatches: 96, schedule: *schedules}
          - {ranks: 64, depth: 128, num_microbatches: 192, schedule: *schedules}
        together: [depth, num_microbatches, schedule]
        alternate: true
      emulated: *emulated-in-full
      frontier:
        settings: {<<: *profiled, model: revvit-b, depth: 96, batch_size: 1024, microbatch_size: null,
                   num_microbatches: auto}
        sweep:
          - {method: *pipelines, num_microbatches: [8, 16, 32, 64]}
          - {method: [store, checkpoint, nested, offload], num_microbatches: 32}
          - {method: auto, total_memory: [3GiB, 4GiB, 8GiB, 32GiB]}
        together: [method, num_microbatches, total_memory]
        alternate: true
      context:
        settings: {<<: *long, ranks: 16, num_microbatches: 16}
        sweep: {depth: [32, 64, 128], method: *lean}
        together: method
        alternate: true
        minutes: 180
      bandwidth:
        settings: {<<: *profiled, depth: 96, measure: bandwidth}
        sweep: [{method: [checkpoint, reverse]}, {method: auto, memory_budget: 2GiB}]
        together: [method, memory_budget]
      timeline:
        settings: {<<: *profiled, depth: 24, measure: trace}
        sweep:
          - {schedule: 1f1b, method: [store, checkpoint]}
          - {schedule: [1f1b, gpipe, interleaved, zb-h1], method: reverse}
    actv_err:
      initial:
        # On the language model, whose training takes minutes and not days.
        settings: &errors
          {model: revllama-s, corpus: fineweb-edu, context: 1024, batch_size: 8, num_microbatches: 4}
        sweep: {depth: [12, 48, 192], precision: [fp32, bf16, fp16], stream: [exact, fp64, fp32, fp16, bf16]}
        together: [precision, stream]
      large-weights:
        settings: {<<: *errors, weight_scale: 4}
        sweep: {depth: [12, 48], precision: [fp32, bf16, fp16], stream: [exact, fp64, fp32, fp16, bf16]}
        together: [precision, stream]
      stages:
        settings: {<<: *errors, ranks: 8, depth: 24, batch_size: 32, precision: bf16}
        sweep: {weight_scale: [1, 4], stream: [exact, fp64, fp32, bf16]}
        together: [weight_scale, stream]
      trained:
        settings: {<<: *errors, weights_of: language-reverse-seed0}
        sweep: {precision: [fp32, bf16, fp16], stream: [exact, fp64, fp32, fp16, bf16]}
        together: stream
