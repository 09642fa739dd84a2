"""The table of commands, their flags and their help. It imports none of them, so that help comes at once."""

from typing import NamedTuple

from absl import flags

# Stand-ins, in the table of commands, for what is not an absl flag: plain words, and `--config.<key>=<value>`.
SUBJECTS, OVERRIDES = "subjects", "overrides"
HOST_FLAGS = ("coordinator_address", "num_processes", "process_id", "cluster")
SEE_HELP = "`arobust --help` shows the commands and flags."


class Command(NamedTuple):
    """A command. The `main` of its module in this package is called with the flags that it needs and takes."""

    module: str
    usage: str
    summary: str
    needs: tuple[str, ...] = ()
    takes: tuple[str, ...] = ()
    overrides: str = ""  # which config keys it lets the user set
    computes: bool = True  # whether it runs a network, and so needs the accelerator


_ANY_KEY = "any key, as in --config.train.epochs=10, --config.attack.eps=4/255 or --config.eval.norms=linf,l2"

COMMANDS = {
    "": Command(
        "train_and_evaluate",
        "--config=C [--workdir=D]",
        "Train, evaluate and report. Run it again to resume.",
        needs=("config",),
        takes=("workdir", "dry_run", OVERRIDES, *HOST_FLAGS),
        overrides=_ANY_KEY,
    ),
    "train": Command(
        "train",
        "train --config=C [--workdir=D]",
        "Train without evaluating. Run it again to resume.",
        needs=("config",),
        takes=("workdir", "dry_run", OVERRIDES, *HOST_FLAGS),
        overrides=_ANY_KEY,
    ),
    "eval": Command(
        "evaluate",
        "eval --workdir=D",
        "Attack a saved run's network.",
        needs=("workdir",),
        takes=("checkpoint", "trust_code", OVERRIDES, *HOST_FLAGS),
        overrides="any key under eval, as in --config.eval.suite=fast, or data.name and data.dir for another test set",
    ),
    "estimate": Command(
        "estimate",
        "estimate --config=C | --study=S",
        "Time a few steps, and predict the hours and the memory.",
        takes=("config", "configs", "study", "methods", "seeds", "grid", "output", OVERRIDES),
        overrides=_ANY_KEY,
    ),
    "analyze": Command(
        "analyze",
        "analyze --workdir=D",
        "Measure the sparsity and norms of a run's weights.",
        needs=("workdir",),
        takes=("checkpoint", "trust_code", OVERRIDES),
        overrides="data.dir, eval.eps.linf or eval.examples, for Theorem 1",
    ),
    "verify": Command(
        "verify",
        "verify --workdir=D [--all]",
        "Check a run's figures against its weights and data.",
        needs=("workdir",),
        takes=("all", "trust_code", OVERRIDES),
        overrides="data.dir or eval.batch_size",
    ),
    "export": Command(
        "export",
        "export --workdir=D --output=F",
        "Write a run's weights: .safetensors, or .pt for PyTorch.",
        needs=("workdir", "output"),
        takes=("checkpoint",),
        computes=False,
    ),
    "sweep": Command(
        "sweep.command",
        "sweep --configs=P,... | --study=S",
        "Train and evaluate many runs, and compare them.",
        takes=("configs", "study", "methods", "seeds", "grid", "workdir", "dry_run", OVERRIDES),
        overrides="any key, for every run, as in --config.train.epochs=10",
    ),
    "report": Command(
        "report",
        "report D... [--output=O]",
        "Compare the runs in or below the folders D.",
        takes=(SUBJECTS, "workdir", "output", "pictures"),
        computes=False,
    ),
    "transfer": Command(
        "transfer",
        "transfer D... --output=O",
        "Measure how well attacks transfer between the runs.",
        needs=("output",),
        takes=(SUBJECTS, "trust_code", OVERRIDES),
        overrides="data.dir, eval.examples, eval.eps.linf or eval.batch_size",
    ),
    "list": Command(
        "listing",
        "list [configs|models|baselines]",
        "Show the shipped configs, the networks or RobustBench's.",
        takes=(SUBJECTS,),
        computes=False,
    ),
}

COMMAND_FLAGS = tuple(dict.fromkeys(flag for command in COMMANDS.values() for flag in command.needs + command.takes))

_TEXT_FLAGS = {
    "config": "A config file or a shipped config's name, with optional variations, as in cifar10_pvtv2:trades.",
    "workdir": "The directory of a run or sweep. Training and `sweep` default to one under runs/.",
    "checkpoint": "Which weights: last, best (by validation accuracy) or a kept step; for `eval`, also all.",
    "output": "A file for `export` or `estimate`, a file or folder for `report`, a folder for `transfer`.",
    "configs": "Config names, files or patterns, as in 'cifar100_*,cifar10_vit:nodecay'.",
    "study": "The runs behind a table of the paper (table1 to table8, figure1), or ours: quickstart, mixers.",
    "methods": "Values of train.method, as in pgd,trades,mart. By default, each config's own.",
    "seeds": "As in 0,1 or 0-4. By default, each config's own.",
    "coordinator_address": "For several hosts: the first one and a free port, as in node0:1234.",
    "cluster": "For several hosts: slurm, gcetpu or gketpu, to detect their address, number and order.",
}
_NUMBER_FLAGS = {
    "num_processes": "For several hosts: how many processes there are.",
    "process_id": "For several hosts: which process this is, counting from 0.",
}
_SWITCHES = {
    "dry_run": "Write nothing. Print the resolved config as JSON, or list a sweep's runs.",
    "trust_code": "Import the network or attack that the run names, though somebody else started it.",
    "all": "Attack every image again, and not only a random sample.",
    "pictures": "Show adversarial examples even of your own data.",
    "version": "Print the version.",
    "help": "Show the commands, or after a command's name, its flags.",
    "helpshort": "The same as --help.",
    "helpfull": "Show every flag.",
}


def define_flags() -> flags.FlagValues:
    """Returns a new set of all flags. absl's global set would carry values over from one call of `main` to the next."""
    defined = flags.FlagValues()
    for name, meaning in _TEXT_FLAGS.items():
        flags.DEFINE_string(name, None, meaning, flag_values=defined, module_name="arobust")
    for name, meaning in _NUMBER_FLAGS.items():
        flags.DEFINE_integer(name, None, meaning, flag_values=defined, module_name="arobust")
    for name, meaning in _SWITCHES.items():
        short_name = "h" if name == "help" else None
        flags.DEFINE_boolean(name, False, meaning, flag_values=defined, module_name="arobust", short_name=short_name)
    meaning = "KEY=V1,V2 runs each value of a config key. Repeat the flag for every combination."
    flags.DEFINE_multi_string("grid", None, meaning, flag_values=defined, module_name="arobust")
    for name in ("dry_run", "trust_code"):
        flags.DEFINE_alias(name.replace("_", "-"), name, flag_values=defined, module_name="arobust")
    meaning = "-1 logs only warnings, 0 progress too, and 1 adds tracebacks and the libraries' logs."
    flags.DEFINE_integer("verbosity", 0, meaning, flag_values=defined, module_name="arobust", short_name="v")
    return defined


def help_text(name: str, defined: flags.FlagValues, *, full: bool) -> str:
    """Returns the help of the command `name`. That of the main command, "", also lists the others."""
    command = COMMANDS[name]
    if name:
        lines = [f"Usage: arobust {command.usage} [FLAGS]", "", command.summary]
    else:
        lines = ["Adversarial training and robustness evaluation. Start with: arobust --config=quickstart", ""]
        lines += [f"  arobust {each.usage:35}{each.summary}" for each in COMMANDS.values()]
        lines += ["", "`arobust COMMAND --help` shows that command's flags. Those of the first one are:"]
    if full:
        return "\n".join([*lines, defined.get_help(), "", f"  --config.KEY=VALUE: Sets {_ANY_KEY}."])
    meanings = {f"--{flag}": defined[flag].help for flag in command.needs + command.takes if flag in defined}
    if "workdir" in command.needs:
        meanings["--workdir"] = "The directory of an existing run."
    if command.overrides:
        meanings["--config.KEY=VALUE"] = f"Sets {command.overrides}."
    meanings["--flagfile"] = "A file with more flags, one on each line."
    meanings |= {f"--{flag}": defined[flag].help for flag in ("verbosity", "version", "helpfull")}
    rows = [flags.text_wrap(text, 110, " " * 25, f"  {flag:23}") for flag, text in meanings.items()]
    return "\n".join([*lines, "", *rows])
