# Your site. Each key can also be given as `--config key=value`. Local runs read this file too.
# Options are a list with one word in each item, or one text that is split as a shell would split it.

partition:              # empty: the cluster's default
account:                # empty: your default
qos:
constraint:             # node features, as for sbatch
clusters:               # as for sbatch, where one login node serves several
accelerator: cpu        # cpu, cuda or rocm
gpus_per_node: 8
gpu_type:               # as in --gres=gpu:TYPE:8. Snakemake takes no hyphen here: use constraint then
cpus_per_gpu: 8         # a node's cores over its GPUs: those that no rank needs decode images
cpu_ranks_per_node: 32  # without GPUs, a run with more ranks than this takes several nodes
data_dir:               # ImageNet's folder, holding train/ and val/; bound read-only
cifar_dir:              # CIFAR-100's archive or folder. Empty: it is downloaded
tokens_dir:             # your own tokenised corpus, as .npy or .bin files. Empty: FineWeb-Edu is downloaded
token_type:             # of its .bin files, if they have no header; such as uint16
time_limit: 1440        # of a job, as for sbatch; longer training saves and goes on in another
retries: 3              # of a training job, beyond those that the time limit makes necessary
binds: []               # further folders for the container, as SOURCE[:TARGET[:ro]]
sbatch_options: []      # such as [--mail-type=FAIL]

image:                  # a ready .sif file, where building is forbidden
unpack_image: true      # for training jobs, into TMPDIR or APPTAINER_TMPDIR; see docs/cluster.md
wrapper: []             # run apptainer under this, and build without --fakeroot; such as [unshare, -r]
exec_options: []        # for `apptainer exec`, such as [--userns]
build_partition:        # where images are built; it needs the internet. Empty: as above
build_megabytes:        # of the build job. Empty: 4000, or 16000 for a GPU image
build_options: []       # for `apptainer build`, such as [--bind, /scratch/wheels]
build_arguments: {}     # of the recipe: BOOTSTRAP, BASE, TORCH_INDEX, PIP_OPTIONS
