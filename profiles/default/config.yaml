# This machine. Snakemake also applies this file beside --profile, and lets it win,
# so it holds nothing that would be wrong on a cluster.
cores: all
rerun-incomplete: true
scheduler: greedy  # the default starts a solver each time that a job ends
