apiVersion: v2
name: parley
description: Serves one quantized language model over gRPC and HTTP, and holds its conversations
version: 0.2.0
appVersion: "0.2.0"
# For the sleep action in the gateway's preStop hook.
kubeVersion: ">=1.30.0-0"
