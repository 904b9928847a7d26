"""The back end for GPUs and slices. It also runs on a CPU, where nearly all of it is tested."""
