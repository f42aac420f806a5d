"""The least that a start on Ray can take: this process and three actors import PyTorch, and do nothing else.

It prints the Unix time at which all have.
"""

import time

import ray
import torch

import rayfl


@ray.remote(num_cpus=0)
class Idle:
    def version(self) -> str:
        return torch.__version__


if __name__ == "__main__":
    with rayfl.private_ray():
        actors = [Idle.remote() for _ in range(3)]
        ray.get([actor.version.remote() for actor in actors])
        print(time.time())
