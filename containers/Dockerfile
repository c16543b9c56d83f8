# An image with the built-in trainer's dependencies. It holds no launcher code, because each run brings a snapshot.
#
#   python -m launcher image build docker [--cpu] [--horovod] [--base IMAGE]
#
# The default base needs no CUDA toolkit, because torch's wheels bring their own libraries.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# DEVICE is cuda or cpu.
ARG DEVICE=cuda
COPY requirements.txt install.sh build-horovod.sh /opt/launcher/
RUN sh /opt/launcher/install.sh dependencies ${DEVICE}

# HOROVOD is yes or no.
ARG HOROVOD=no
RUN [ ${HOROVOD} = no ] || sh /opt/launcher/install.sh horovod ${DEVICE}
