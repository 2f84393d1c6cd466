# Any Slurm cluster. What differs between sites is in site.yaml.
executor: slurm
software-deployment-method: apptainer  # runs use containers/*.sif, under either program's name
jobs: 32
keep-going: true
latency-wait: 60
slurm-status-command: squeue  # sacct hangs where there is no accounting, and misses an outside scancel
slurm-init-seconds-before-status-checks: 10
seconds-between-status-checks: 10
