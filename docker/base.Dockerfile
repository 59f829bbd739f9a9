# trainlaunch alone, for jobs with no distribution.
ARG BASE=python:3.11-slim-bookworm

# The hostname library needs a compiler, which stays behind in this stage.
FROM ${BASE} AS launcher
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /tmp/trainlaunch
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /tmp/trainlaunch

FROM ${BASE}
COPY --from=launcher /wheels /opt/trainlaunch
RUN pip install --no-cache-dir /opt/trainlaunch/*.whl
# SDK 3 replaces the entry point with bash, which reads this file first.
COPY src/trainlaunch/platforms/hook.sh /opt/trainlaunch/hook.sh
ENV TRAINLAUNCH_BASH_ENV=${BASH_ENV} BASH_ENV=/opt/trainlaunch/hook.sh
ENTRYPOINT ["train"]
RUN train doctor
