import pytest

from uncliff.errors import UncliffError
from uncliff.run.cluster.place import place_in_cluster
from uncliff.run.recording.launchers import with_launcher_first
from uncliff.run.recording.script import Script

ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def rearranged(words):
    name, *arguments = words.removeprefix("-m ").split()
    return with_launcher_first(Script(name, tuple(arguments), words.startswith("-m")), ["run", "--steps=3"])


@pytest.mark.parametrize(
    ("launcher", "program", "after_uncliff"),
    [
        ("-m torch.distributed.run --nproc-per-node 2", "a.py -x", "a.py -x"),
        ("/env/bin/torchrun --nproc_per_node=gpu", "--module pkg.train", "-m pkg.train"),
        ("accelerate launch --num_processes 2 --config_file two.yaml", "a.py", "a.py"),
    ],
)
def test_a_launcher_of_many_ranks_starts_an_uncliff_for_each(
    launcher, program, after_uncliff, write, monkeypatch
):
    monkeypatch.chdir(write("two.yaml", "").parent)
    meant = f"{launcher} -m uncliff run --steps=3 {after_uncliff}"
    assert rearranged(f"{launcher} {program}").words == meant.split()


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("srun -n 4 python3 a.py", "srun -n 4 uncliff run --steps=3 a.py"),
        ("torchrun --nnodes 2 --standalone train --config c.py", "torchrun --nnodes 2"),
        ("torchrun --nnodes 2 --no-python bash a.py", "torchrun --nnodes 2"),
    ],
)
def test_a_launcher_that_might_run_the_program_itself_is_refused(words, start, write, monkeypatch):
    monkeypatch.chdir(write("train", "").parent)
    with pytest.raises(UncliffError) as error:
        rearranged(words)
    assert str(error.value).splitlines()[-1].strip().startswith(start)


@pytest.mark.parametrize("words", ["accelerate launch a.py", "torchrun --nproc-per-node=1 a.py"])
def test_a_launcher_of_one_rank_is_let_through(words):
    assert rearranged(words) is None


@pytest.mark.parametrize(
    ("variables", "rank_and_size"),
    [
        (
            ADDRESS | {"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
            (3, 4),
        ),
        (ADDRESS | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        (ADDRESS | {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # The batch script itself.
        (ADDRESS | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, None),  # Independent tasks.
    ],
)
def test_the_place_in_a_cluster_comes_from_the_innermost_launcher(variables, rank_and_size):
    place = place_in_cluster(variables)
    assert (place and (place.rank, place.size)) == rank_and_size


@pytest.mark.parametrize("rank", ["two", "2"])
def test_a_bad_rank_is_named(rank):
    with pytest.raises(UncliffError, match="RANK"):
        place_in_cluster(ADDRESS | {"RANK": rank, "WORLD_SIZE": "2"})
