# What `--config rehearse=true` changes in a run's settings. A null removes the setting.
training: {steps: 30, epochs: null, eval_every: 15, eval_samples: 1024, checkpoint_every: 15, keep_checkpoints: 2}
profiling: {steps: 3, context_budget: 2MiB}  # a real budget would take long to search
check: {par_mode: null, data_parallel: null, schedule: null, chunks_per_rank: null, engine: null, activations: null}

# Further changes where a scale that needs GPUs is rehearsed without any. It then has at most two ranks.
shrunk: {batch_size: 8, microbatch_size: null, num_microbatches: 4, workers: 0}
shrunk_training: {steps: 4, eval_every: 2, checkpoint_every: 2, eval_samples: 8}
shrunk_profiling: {steps: 2, warmup_steps: 0}
shrunk_built_in: {depth: 4, width: 32, heads: 2, patch: 8, image_size: 32, context: 32}
shrunk_text: {data_dir: data/language-reference.txt}
shrunk_corpus: {data_dir: data/tokens/language-reference.npy, vocabulary: 1024, token_type: null}
shrunk_imagenet: &stand-in {data_dir: data/stand-in}
shrunk_image_folder: *stand-in
shrunk_cifar_10: *stand-in
shrunk_cifar_100: *stand-in
