# One of AWS's training images, with trainlaunch in place of sagemaker-training.
# BASE has no default: a container's address depends on the region and the framework.
ARG BASE
FROM ${BASE}

# Install your own packages above this line, because any of them may bring the original back.
COPY . /tmp/trainlaunch
# The second install restores our files if the base already had both launchers, and wins `train`
# back from sagemaker-containers, which the XGBoost and scikit-learn images need for serving.
RUN pip uninstall -y sagemaker-training \
 && pip install --no-cache-dir /tmp/trainlaunch \
 && pip install --no-cache-dir --force-reinstall --no-deps /tmp/trainlaunch \
 && rm -rf /tmp/trainlaunch

# SDK 3 replaces the entry point with bash, which reads this file first.
COPY src/trainlaunch/platforms/hook.sh /opt/trainlaunch/hook.sh
ENV TRAINLAUNCH_BASH_ENV=${BASH_ENV} BASH_ENV=/opt/trainlaunch/hook.sh
# The base's bash entry point runs `train` as a child and passes no signal on, so a stop would
# never reach the script. `train` itself corrects the hostname and sets Hugging Face's defaults.
ENTRYPOINT ["train"]
RUN train doctor
