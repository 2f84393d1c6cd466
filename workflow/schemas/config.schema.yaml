$schema: https://json-schema.org/draft/2020-12/schema
description: config.yaml together with profiles/slurm/site.yaml
type: object
additionalProperties: false
properties:
  format_version: {type: integer, minimum: 1, maximum: 1, default: 1}
  scale: {type: string}
  compare: {$ref: "#/$defs/optional"}
  rehearse: {type: boolean, default: false}
  claims:
    type: object
    additionalProperties: false
    properties:
      memory_growth: {type: number, minimum: 0, default: 0.1}
      gradient_error: {type: number, minimum: 0, default: 0}
      accuracy_drop: {type: number, default: 0.02}
      language_loss_rise: {type: number, default: 0.03}
      throughput_share: {type: number, minimum: 0, default: 0.6}
      rivals_growth: {type: number, default: 0.25}
      budget_speedup: {type: number, minimum: 0, default: 1.0}
  tolerances:
    type: object
    additionalProperties: false
    properties:
      memory_growth: {type: number, minimum: 0, default: 0.05}
      gradient_error: {type: number, minimum: 0, default: 0}
      accuracy_drop: {type: number, minimum: 0, default: 0.02}
      language_loss_rise: {type: number, minimum: 0, default: 0.03}
      throughput_share: {type: number, minimum: 0, default: 0.15}
      rivals_growth: {type: number, minimum: 0, default: 0.15}
      budget_speedup: {type: number, minimum: 0, default: 0.5}
  simulation:
    type: object
    additionalProperties: false
    properties:
      most_ranks: {type: integer, minimum: 1, maximum: 2048, default: 1024}
      latency: {type: number, minimum: 0, default: 0.0001}
      bandwidth: {type: number, minimum: 1, default: 1.0e+9}
      memory: {type: integer, format: size, default: 1GiB}
  methods:
    type: object
    additionalProperties: {$ref: "#/$defs/settings"}
  scales:
    type: object
    additionalProperties:
      type: object
      additionalProperties: false
      properties:
        needs_gpus: {type: boolean, default: false}
        one_node:
          description: No run has more ranks than gpus_per_node
          type: boolean
          default: false
        simulation: {type: object, default: {}}
        training: {$ref: "#/$defs/groups"}
        profiling: {$ref: "#/$defs/groups"}
        actv_err: {$ref: "#/$defs/groups"}

  partition: {$ref: "#/$defs/names"}
  account: {$ref: "#/$defs/optional"}
  qos: {$ref: "#/$defs/names"}
  constraint: {$ref: "#/$defs/optional"}
  clusters: {$ref: "#/$defs/names"}
  accelerator: {type: string, enum: [cpu, cuda, rocm], default: cpu}
  gpus_per_node: {type: integer, minimum: 1, default: 8}
  gpu_type: {type: [string, "null"], pattern: "^[A-Za-z0-9_.]+$", default: null}
  cpus_per_gpu: {type: integer, minimum: 1, default: 8}
  cpu_ranks_per_node: {type: integer, minimum: 1, default: 32}
  data_dir: {$ref: "#/$defs/optional"}
  cifar_dir: {$ref: "#/$defs/optional"}
  time_limit: {type: integer, format: minutes, minimum: 1, default: 1440}
  retries: {type: integer, minimum: 0, maximum: 1000, default: 3}
  binds: {$ref: "#/$defs/texts"}
  sbatch_options: {$ref: "#/$defs/texts"}
  image: {$ref: "#/$defs/optional"}
  unpack_image: {type: boolean, default: true}
  exec_options: {$ref: "#/$defs/words"}
  build_partition: {$ref: "#/$defs/names"}
  build_megabytes: {type: [integer, "null"], minimum: 1, default: null}
  build_options: {$ref: "#/$defs/words"}
  build_arguments: {type: object, additionalProperties: {type: string}, default: {}}
  wrapper: {$ref: "#/$defs/words"}

$defs:
  names: {type: [string, "null"], format: commas, default: null}
  optional: {type: [string, "null"], default: null}
  texts: {type: array, items: {type: string}, default: []}
  words: {type: array, format: words, items: {type: string}, default: []}
  settings:
    description: Flags of `revpipe`, which checks them, and ranks, method, series and weights_of
    type: object
    default: {}
  groups:
    type: object
    default: {}
    additionalProperties:
      type: object
      additionalProperties: false
      properties:
        settings: {$ref: "#/$defs/settings"}
        sweep:
          description: Every combination of one map's values is a run; a list of maps gives the runs of all
          type: array
          items: {type: object}
          default: [{}]
        together:
          description: The swept keys whose values share one launch
          $ref: "#/$defs/texts"
        alternate: {type: boolean, default: false}
        minutes: {type: [integer, "null"], format: minutes, minimum: 1, default: null}
        megabytes: {type: [integer, "null"], minimum: 1, default: null}
