apiVersion: v2
name: lockstep
description: An LLM server whose logprobs can be trusted
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
