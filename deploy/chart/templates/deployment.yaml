{{- include "towpath.check" . }}
{{- $hasVolume := include "towpath.hasVolume" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "towpath.metadata" . | nindent 2 }}
  annotations:
    {{- include "towpath.stays" . | nindent 4 }}
spec:
  replicas: {{ ternary 1 .Values.replicas .Values.maintenance }}
  strategy:
    {{- if or $hasVolume .Values.maintenance }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "towpath.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "towpath.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # They would be variables named TOWPATH_….
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if gt (int .Values.replicas) 1 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "towpath.selector" . | nindent 14 }}
      {{- end }}
      containers:
        - name: towpath
          image: {{ include "towpath.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.maintenance }}
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          {{- else }}
          args:
            - serve
            {{- if .Values.config }}
            - --config=/etc/towpath/config/towpath.yaml
            {{- end }}
            {{- with .Values.repository.url }}
            - {{ quote . }}
            {{- with $.Values.repository.branch }}
            - {{ printf "--rev=%s" . | quote }}
            {{- end }}
            {{- end }}
            - --interval={{ .Values.repository.interval }}
            - --listen=0.0.0.0:8080
            - --data-dir=/data
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          env:
            {{- include "towpath.env" . | nindent 12 }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/towpath}
            {{- if .Values.config }}
            # As a folder, since a subPath is never updated.
            - {name: config, mountPath: /etc/towpath/config, readOnly: true}
            {{- end }}
            {{- if .Values.ssh.secret }}
            - {name: ssh, mountPath: /home/towpath/.ssh, readOnly: true}
            {{- end }}
            {{- range $place, $name := .Values.secretVolumes }}
            - {name: secret-{{ $place }}, mountPath: /etc/towpath/secrets/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        {{- if $hasVolume }}
        - name: data
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default .Release.Name | quote }}}
        {{- else }}
        - {name: data, emptyDir: {}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
        {{- if .Values.config }}
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        {{- end }}
        {{- with .Values.ssh.secret }}
        - {name: ssh, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- range $place, $name := .Values.secretVolumes }}
        - {name: secret-{{ $place }}, secret: {secretName: {{ quote $name }}, defaultMode: 0440}}
        {{- end }}
