"""config.yaml and the site's settings, as people write them."""

import re

import pytest
import yaml

from launches.config import read
from launching import ROOT
from projects import project
from revpipe import ConfigError

# `make test-cluster` checks these against sbatch itself.
TIMES = yaml.load((ROOT / "tests/cluster/times.yaml").read_text(), yaml.BaseLoader)
TIMES = {text: int(minutes) for text, minutes in TIMES.items()}


def fingerprints(loaded):
    return {name: launch.fingerprint for name, launch in loaded.launches.items()}


def test_other_spellings_give_the_clean_files_runs():
    clean = {
        "settings": {"ranks": 2, "lr": 0.001, "batch_size": 100, "tied": False, "schedule": "1f1b"},
        "sweep": [{"method": ["reverse"], "seed": [0, 1]}],
        "together": ["seed"],
    }
    typed = {
        "Settings": {"Ranks": "2", "LR": "1e-3", "batch-size": "1e2", "tied": "No", "schedule": "1F1B"},
        "sweep": {"Method": "Reverse", "seed": ["0", 1.0]},
        "together": "SEED",
    }
    assert fingerprints(project(typed, scale="Quick")) == fingerprints(project(clean))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = (ROOT / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert fingerprints(project(**read(tmp_path / "config.yaml"))) == fingerprints(project())


@pytest.mark.parametrize(
    ("typed", "size"),
    [("1.5GiB", 3 * 2**29), ("8 gb", 8 * 10**9), ("2e9", 2 * 10**9), ("3Mi", 3 * 2**20), (7, 7)],
)
def test_a_size_may_have_any_usual_unit(typed, size):
    assert project(simulation={"memory": typed}).config["simulation"]["memory"] == size


def test_yamls_surprises_do_not_change_a_value(tmp_path):
    (tmp_path / "site.yaml").write_text("account: 0123\npartition: no\nretries: 010\ntime_limit: 1:30:00\n")
    given = read(tmp_path / "site.yaml")
    config = project(**given).config
    assert [config[key] for key in given] == ["0123", "no", 10, 90]


@pytest.mark.parametrize(("text", "expected"), TIMES.items())
def test_a_time_means_what_it_does_to_sbatch(tmp_path, text, expected):
    (tmp_path / "site.yaml").write_text(f"time_limit: {text}\n")
    assert project(**read(tmp_path / "site.yaml")).config["time_limit"] == expected
    assert project({"minutes": text}).launches["training", "mine"].allowed == expected
    assert project(sbatch_options=f"-t {text}").config["time_limit"] == expected


@pytest.mark.parametrize(
    "options",
    [
        ["--mail-type=FAIL", "--wckey=my key", "--clusters=east", "--requeue", "-xn1"],
        ["--mail-type FAIL", "--wckey 'my key'", "--clusters east", "--requeue", "-x n1"],
        ["--mail-type", "FAIL", "--wckey", "my key", "-M", "east", "--requeue", "-x", "n1"],
        '--mail-type FAIL --wckey="my key" -Meast --requeue -x n1',
    ],
)
def test_sbatchs_options_may_be_spelt_in_any_of_its_ways(options):
    config = project(sbatch_options=options).config
    assert config["sbatch_options"] == ["--mail-type=FAIL", "--wckey=my key", "--requeue", "-xn1"]
    assert config["clusters"] == "east"


@pytest.mark.parametrize("typed", ["short, long", " short ,long", ["short", "long"]])
def test_a_list_of_partitions_is_given_to_slurm_without_spaces(typed):
    assert project(partition=typed).config["partition"] == "short,long"


def test_apptainers_options_may_hold_their_values():
    squash = ["--mksquashfs-args", "-comp zstd"]
    config = project(wrapper="unshare -r", exec_options=["--bind /my data"], build_options=squash).config
    found = [config[key] for key in ("wrapper", "exec_options", "build_options")]
    assert found == [["unshare", "-r"], ["--bind", "/my data"], squash]


@pytest.mark.parametrize(
    ("group", "top", "message"),
    [
        (None, {"partiton": "a"}, "unknown key 'partiton'; did you mean 'partition'?"),
        (None, {"scale": "quik"}, "did you mean 'quick'?"),
        (
            None,
            {"claims": {"memory_growth": "ten"}},
            "claims.memory_growth is 'ten': input should be a valid number",
        ),
        (None, {"accelerator": "gpu"}, "choose from cpu, cuda, rocm"),
        (None, {"format_version": 2}, "format_version"),
        (None, {"simulation": {"memory": "much"}}, "simulation.memory is 'much': could not parse"),
        (None, {"simulation": {"memory": "1,5GB"}}, "simulation.memory is '1,5GB'"),
        (None, {"account": ["a", "b"]}, "account is ['a', 'b']: input should be a valid string"),
        (None, {"sbatch_options": ["--comment=it's"]}, "sbatch_options: No closing quotation"),
        (None, {"time_limit": "two days"}, "time_limit is 'two days': input should be a valid number"),
        (None, {"sbatch_options": ["--mem 4G"]}, "each job sets --mem for itself"),
        (None, {"sbatch_options": ["mail-type=FAIL"]}, "'mail-type=FAIL' is no option"),
        (None, {"scale": "reference", "rehearse": "yes"}, "no runs to rehearse"),
        ({"setings": {}}, {}, "did you mean 'settings'?"),
        ({"settings": {"dept": 3}}, {}, "training.mine: unknown setting 'dept'; did you mean 'depth'?"),
        ({"settings": {"rank": 3}}, {}, "did you mean 'ranks'?"),
        ({"settings": {"lr": [1, 2]}}, {}, "lr is '[1, 2]': input should be a valid number"),
        ({"settings": {"weights_of": "other"}}, {}, "unknown training run in weights_of"),
        ({"settings": {"model": "absent:spec"}}, {}, "the spec's module absent is not in"),
        ({"settings": {"dataset": "cifar10"}}, {}, "cifar-10 needs --data-dir"),
        ({"sweep": {"seed": []}}, {}, "sweep.seed has no values"),
        ({"sweep": {key: list(range(1, 200)) for key in ("seed", "depth", "steps")}}, {}, "limit of 10000"),
        ({"settings": {"ranks": 10**6}}, {}, "above the limit of 16384"),
        ({"settings": {"num_microbatches": 10**6}}, {}, "less than or equal to 65536"),
    ],
)
def test_a_mistake_is_named(group, top, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        project(group, **top)


def test_runs_that_share_a_launch_share_its_processes_memory():
    assert project(accelerator="cuda").launches["profiling", "throughput"].megabytes < 20_000


@pytest.mark.parametrize("gpus", [2, 3, 4, 6, 8])
def test_the_gpu_scale_fits_one_node_and_a_reviewers_budget(gpus):
    launches = project(scale="gpu", accelerator="cuda", gpus_per_node=gpus).launches.values()
    assert max(launch.ranks for launch in launches if launch.gpus) == gpus
    assert {launch.nodes for launch in launches} == {1}
    assert 10 < sum(launch.hours for launch in launches) <= 24


def test_a_jobs_time_grows_with_its_work_and_its_loader_gets_the_spare_cores():
    few, many = (project(scale="paper", accelerator="cuda", cpus_per_gpu=n).launches for n in (4, 16))
    small, large = ("training", "vision_reverse_seed0"), ("training", "vision_l_reverse")
    assert many["profiling", "timeline_1f1b_store"].allowed == 30
    assert 60 < many[small].allowed < few[small].allowed < many[large].allowed
    assert "--workers=120" in many[small].flags(many[small].cpus)


@pytest.mark.parametrize("scale", ["gpu", "paper"])
def test_a_rehearsal_on_gpus_has_every_kind_of_launch_at_its_own_size(scale, monkeypatch):
    monkeypatch.chdir(ROOT)

    def kinds(launches):
        keys = ("exp_mode", "model", "dataset", "engine", "schedule", "activations", "precision", "stream")
        runs = (run for launch in launches.values() for run in launch.runs if run.experiment != "check")
        return {(run.ranks, *(getattr(run.settings, key) for key in keys)) for run in runs}

    rehearsal = project(scale=scale, accelerator="cuda", rehearse=True)
    assert kinds(rehearsal.launches) == kinds(project(scale=scale, accelerator="cuda").launches)
    assert max(launch.allowed for launch in rehearsal.launches.values() if launch.gpus) == 30
    assert rehearsal.launches["check", "vision"].nodes == {"gpu": 1, "paper": 2}[scale]


def test_a_path_that_snakemake_would_read_as_shell_still_marks_runs_stale(tmp_path):
    text = tmp_path / "$(it's) {mine}.txt"
    group = {"settings": {"model": "gpt-tiny", "data_dir": str(text)}}
    loaded = project(group)
    text.write_text("new")
    assert fingerprints(project(group)) != fingerprints(loaded)
    assert loaded.launches["training", "mine"].inputs == []


def test_a_specs_files_mark_its_runs_stale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Lab").mkdir()
    (tmp_path / "Lab/spec.py").write_text("import numpy, helper\nraise SystemExit")  # it is never run
    for name in ("helper.py", "unrelated.py", "it's, mine.json"):
        (tmp_path / name).write_text("")
    group = {"settings": {"model": "Lab.spec:Make", "method": "store", "spec_files": ["it's, mine.json"]}}
    loaded = project({**group, "megabytes": 9000})
    launch, before = loaded.launches["training", "mine"], fingerprints(loaded)
    assert {"--model=Lab.spec:Make", "--ordinary=True"} <= set(launch.flags(1).split())
    assert launch.megabytes == 10_000
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert fingerprints(project(group)) == before
    (tmp_path / "helper.py").write_text("x = 1")
    assert fingerprints(project(group)) != before


@pytest.mark.parametrize("scale", ["gpu", "paper"])
def test_a_gpu_scales_comparisons_at_one_microbatch_do_not_time_the_host(scale):
    """An H100 does about 4e14 flops a second, and Python needs a millisecond to launch a branch's passes."""
    launches = project(scale=scale).launches.values()
    runs = [run for job in launches for run in job.runs if run.labels["group"] in ("throughput", "scaling")]
    assert runs
    for settings in (run.settings for run in runs):
        arch, side = settings.architecture, 32 if settings.dataset == "cifar-100" else settings.image_size
        tokens = settings.microbatch_size * (side // arch.patch_for(side)) ** 2
        # An average branch has 6 width² weights. Each takes 2 flops in each of 4 passes.
        assert 8 * 6 * arch.width**2 * tokens / 4e14 > 1.5e-3
