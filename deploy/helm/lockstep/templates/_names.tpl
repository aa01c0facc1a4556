{{- define "lockstep.name" -}}
{{ ternary .Release.Name (printf "%s-lockstep" .Release.Name) (contains "lockstep" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/*
A LeaderWorkerSet needs its name for a headless Service of its own. Its pods get a label of that name, their group's
number and a hash, which must fit 63 characters.
*/}}
{{- define "lockstep.groupName" -}}
{{- $name := include "lockstep.name" . }}
{{- if gt (len $name) 40 }}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) }}
{{- end }}
{{- $name }}-group
{{- end }}

{{/* What an autoscaler scales. */}}
{{- define "lockstep.scaleTarget" -}}
{{- if .Values.leaderWorkerSet.enabled -}}
{apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ include "lockstep.groupName" . }}}
{{- else -}}
{apiVersion: apps/v1, kind: Deployment, name: {{ include "lockstep.name" . }}}
{{- end }}
{{- end }}

{{- define "lockstep.selector" -}}
app.kubernetes.io/name: lockstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lockstep.labels" -}}
{{ include "lockstep.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Ends with the labels, so that a caller can add more. */}}
{{- define "lockstep.metadata" -}}
name: {{ include "lockstep.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "lockstep.labels" . | nindent 2 }}
{{- end }}
