# A SageMaker training image. In a clone: docker build -f examples/sagemaker/Dockerfile .
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /tmp/rankrun/
COPY src /tmp/rankrun/src
RUN pip install --no-cache-dir '/tmp/rankrun[examples]'
COPY examples/train.py /opt/ml/code/train.py
WORKDIR /opt/ml/code
# In exec form, so that SIGTERM reaches rankrun. Hyperparameters follow as arguments: {"steps": "500"} is --steps 500.
ENTRYPOINT ["rankrun", "train.py", "--checkpoint", "/opt/ml/model/model.pt"]
