import argparse
import collections
import concurrent.futures
import multiprocessing
import sys

import torch
import transformers

from .compare import FAULTS, MATCHES, MIXES_AND_WARNS, REFUSED, UNTRIED, WARNED, compare
from .tiny import model_names


def quiet():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description="Compares fa3 with eager attention in transformers' architectures.")
    parser.add_argument("names", nargs="*", default=list(model_names()), help="architectures; by default all")
    names, by_verdict = parser.parse_args().names, collections.defaultdict(list)
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"), quiet) as pool:
        for name, verdicts in zip(names, pool.map(compare, names), strict=True):
            print(name, verdicts, flush=True)
            found = {verdict for verdict, _ in verdicts.values()}
            worst = next(
                each for each in (*FAULTS, REFUSED, MIXES_AND_WARNS, MATCHES, WARNED, UNTRIED) if each in found
            )
            by_verdict["some calls refused" if worst == REFUSED and len(found) > 1 else worst].append(name)
    print(f"\ntransformers {transformers.__version__}, {len(names)} architectures")
    for verdict, members in sorted(by_verdict.items()):
        print(f"{verdict}: {len(members)}", *([] if verdict == MATCHES else members))
    return any(fault in by_verdict for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
