apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore    # An eviction costs no retry: not for the pod itself,
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore    # and not for those that stop with it.
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob   # The script's fault. A machine's counts towards backoffLimit.
        onExitCodes: {operator: NotIn, values: [137, 175]}
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: my-training-image
          workingDir: /shared
          command: [train, run, train.py, --hosts, "2", --distribution, torch_distributed,
                    --set, autosave=true, --set, stop_grace=115,
                    --channel, train=data, --output, results]
          env:
            - name: SAGEMAKER_LAUNCHER_SECRET
              valueFrom: {secretKeyRef: {name: trainer, key: secret}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: shm, emptyDir: {medium: Memory}}
