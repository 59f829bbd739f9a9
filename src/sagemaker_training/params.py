"""The names of the hyperparameters and variables that SageMaker's SDKs send."""

from trainlaunch.platforms.sagemaker import toolkit as _toolkit

SAGEMAKER_PREFIX = _toolkit.PREFIX
SAGEMAKER_HYPERPARAMETERS = _toolkit.RESERVED

# Hyperparameters
DEFAULT_MODULE_NAME_PARAM = "default_user_module_name"
DISTRIBUTION_INSTANCE_GROUPS = "sagemaker_distribution_instance_groups"
ENABLE_METRICS_PARAM = "sagemaker_enable_cloudwatch_metrics"
JOB_NAME_PARAM = "sagemaker_job_name"
LOG_LEVEL_PARAM = "sagemaker_container_log_level"
MPI_CUSTOM_OPTIONS = "sagemaker_mpi_custom_mpi_options"
MPI_NUM_PROCESSES = "sagemaker_mpi_num_processes"
MPI_PROCESSES_PER_HOST = "sagemaker_mpi_num_of_processes_per_host"
REGION_NAME_PARAM = "sagemaker_region"
S3_OUTPUT_LOCATION_PARAM = "sagemaker_s3_output"
SAGEMAKER_NETWORK_INTERFACE_NAME = "sagemaker_network_interface_name"
SMDATAPARALLEL_CUSTOM_MPI_OPTIONS = "sagemaker_distributed_dataparallel_custom_mpi_options"
SUBMIT_DIR_PARAM = "sagemaker_submit_directory"
TUNING_METRIC_PARAM = "_tuning_objective_metric"
USER_PROGRAM_PARAM = "sagemaker_program"

# Switches
MPI_ENABLED = _toolkit.SWITCHES["mpi"]
MULTI_WORKER_MIRRORED_STRATEGY_ENABLED = _toolkit.SWITCHES["multi_worker_mirrored_strategy"]
PARAMETER_SERVER_ENABLED = _toolkit.SWITCHES["parameter_server"]
PYTORCH_XLA_MULTI_WORKER_ENABLED = _toolkit.SWITCHES["pytorch_xla"]

# Variables
CURRENT_HOST_ENV = "CURRENT_HOST"
DEFAULT_INVOCATIONS_ACCEPT_ENV = "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"
ENABLE_METRICS_ENV = ENABLE_METRICS_PARAM.upper()
FRAMEWORK_TRAINING_MODULE_ENV = "SAGEMAKER_TRAINING_MODULE"
JOB_NAME_ENV = JOB_NAME_PARAM.upper()
LOG_LEVEL_ENV = LOG_LEVEL_PARAM.upper()
REGION_NAME_ENV = REGION_NAME_PARAM.upper()
S3_ENDPOINT_URL = "S3_ENDPOINT_URL"
S3_OUTPUT_LOCATION_ENV = S3_OUTPUT_LOCATION_PARAM.upper()
SAGEMAKER_BIND_TO_PORT_ENV = "SAGEMAKER_BIND_TO_PORT"
SAGEMAKER_SAFE_PORT_RANGE_ENV = "SAGEMAKER_SAFE_PORT_RANGE"
SM_HP_MP_PARAMETERS = "SM_HP_MP_PARAMETERS"
SUBMIT_DIR_ENV = SUBMIT_DIR_PARAM.upper()
TRAINING_JOB_ENV = "TRAINING_JOB_NAME"
USER_PROGRAM_ENV = USER_PROGRAM_PARAM.upper()
