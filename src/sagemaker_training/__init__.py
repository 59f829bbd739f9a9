"""The import names of AWS's ``sagemaker-training``, translated to trainlaunch.

New code should import ``trainlaunch``. docs/migration.rst lists every difference.
"""

from trainlaunch.platforms.sagemaker import hardware as _host

SM_EFA_NCCL_INSTANCES = list(_host.EFA_INSTANCES)
SM_EFA_RDMA_INSTANCES = list(_host.RDMA_INSTANCES)
