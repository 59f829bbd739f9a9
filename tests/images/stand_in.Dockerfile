# What matters to us of a Deep Learning Container: a compiler, AWS's launcher, one of AWS's
# container packages, and bash as PID 1. Also what only some of AWS's images have: the older toolkit,
# the scripts that correct the hostname and set defaults, and a BASH_ENV.
ARG BASE
FROM ${BASE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gcc libc6-dev python3-dev
RUN pip install --no-cache-dir --no-compile sagemaker-training==5.1.4 \
 && pip install --no-cache-dir --no-deps sagemaker-mxnet-training==4.3.0 \
 && mv /usr/local/bin/train /tmp/train \
 && pip install --no-cache-dir --no-deps sagemaker-containers==2.8.6.post2 \
 && mv /tmp/train /usr/local/bin/train
RUN cd /usr/local/bin \
 && echo 'export TOKENIZERS_PARALLELISM=false' > hf_optimizations.sh \
 && touch start_with_right_hostname.sh \
 && chmod +x *.sh \
 && echo 'FROM_THE_BASE=yes' > /etc/base.sh
ENV BASH_ENV=/etc/base.sh
ENV SAGEMAKER_TRAINING_MODULE=sagemaker_mxnet_container.training:main
# With `train` as its last command, bash would exec it.
ENTRYPOINT ["bash", "-c", "train; exit $?"]
