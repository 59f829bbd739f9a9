# MXNet, with its distributed kvstore.
ARG BASE=python:3.11-slim-bookworm

# The hostname library needs a compiler, which stays behind in this stage.
FROM ${BASE} AS launcher
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /tmp/trainlaunch
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /tmp/trainlaunch

FROM ${BASE}
# MXNet's wheel links to these and does not carry them.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        libgomp1 libquadmath0 \
 && rm -rf /var/lib/apt/lists/*
# MXNet uses names that NumPy 1.24 removed.
ARG PACKAGES="mxnet==1.9.1 numpy<1.24"
RUN pip install --no-cache-dir ${PACKAGES}
COPY --from=launcher /wheels /opt/trainlaunch
RUN pip install --no-cache-dir /opt/trainlaunch/*.whl
# SDK 3 replaces the entry point with bash, which reads this file first.
COPY src/trainlaunch/platforms/hook.sh /opt/trainlaunch/hook.sh
ENV TRAINLAUNCH_BASH_ENV=${BASH_ENV} BASH_ENV=/opt/trainlaunch/hook.sh
ENTRYPOINT ["train"]
RUN train doctor parameter_server
