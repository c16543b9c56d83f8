"""Running ranks in an image. A new container runtime is a file here, and a line in `RUNTIMES`."""
