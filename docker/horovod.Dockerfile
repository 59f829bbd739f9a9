# Horovod for TensorFlow, over Open MPI.
ARG BASE=python:3.11-slim-bookworm

# The hostname library needs a compiler, which stays behind in this stage.
FROM ${BASE} AS launcher
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /tmp/trainlaunch
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /tmp/trainlaunch

FROM ${BASE} AS framework
# Installing sshd makes host keys, which no layer may keep. Each job makes its own.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        openmpi-bin openssh-client openssh-server \
 && rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/*
# The last TensorFlow with Keras 2, which Horovod is written for.
ARG PACKAGES="tensorflow-cpu==2.15.1"
RUN pip install --no-cache-dir ${PACKAGES}

# Horovod compiles against the very TensorFlow and MPI that it will run with.
FROM framework AS horovod
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        cmake g++ libopenmpi-dev make
RUN pip install --no-cache-dir 'setuptools<70' wheel \
 && HOROVOD_WITH_MPI=1 HOROVOD_WITH_TENSORFLOW=1 \
    HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITHOUT_PYTORCH=1 \
    pip wheel --no-cache-dir --no-build-isolation --no-deps --wheel-dir /wheels horovod==0.28.1

FROM framework
COPY --from=horovod /wheels /opt/horovod
RUN pip install --no-cache-dir /opt/horovod/*.whl
COPY --from=launcher /wheels /opt/trainlaunch
RUN pip install --no-cache-dir /opt/trainlaunch/*.whl
# SDK 3 replaces the entry point with bash, which reads this file first.
COPY src/trainlaunch/platforms/hook.sh /opt/trainlaunch/hook.sh
ENV TRAINLAUNCH_BASH_ENV=${BASH_ENV} BASH_ENV=/opt/trainlaunch/hook.sh
ENTRYPOINT ["train"]
RUN train doctor mpi leader
