# The flags that each command takes. A test keeps this equal to the program's.
agent: >-
  --additional-xids-to-ignore --address --clock-events-count-window-size --collect-interval
  --collectors --config-file --configmap-data --container-labels --container-runtime-socket
  --cpu-devices --dcgm-log-level --deadline --debug --devices --disable-startup-validate
  --driver-root --dump-compression --dump-directory --dump-enabled --dump-retention
  --enable-dcgm-log --enable-exporter-metrics --enable-gpu-bind-unbind-watch --enable-pprof
  --error-window --fake-gpus --fatal-xids --gpu-bind-unbind-poll-interval --harmless-xids
  --host-label --host-root --hpc-job-mapping-dir --hung-after --kernel-log --key-file --kubernetes
  --kubernetes-enable-dra --kubernetes-enable-pod-labels --kubernetes-enable-pod-uid
  --kubernetes-gpu-id-type --kubernetes-pod-label-allowlist-regex --kubernetes-virtual-gpus
  --link-grace --log-format --max-concurrent-scrapes --no-faults --no-hostname
  --nvidia-resource-names --pod-resources-kubelet-socket --policy --rbmn --remote-hostengine-info
  --replace-blanks-in-model-name --session --state-dir --strict-xids --switch-devices
  --use-old-namespace --watch-max-keep-age --watch-max-keep-samples --web-config-file
  --web-read-timeout --web-systemd-socket --web-write-timeout --xid-count-window-size -a -c -d -f -k
  -m -n -o -p -r -s -x
watch: >-
  --agent-port --bearer-token-file --ca-file --client-cert --client-key --collect-interval
  --concurrency --context --drain-command --drain-timeout --error-window --expect-gpus
  --expect-total --exporter-port --exporter-selector --exporter-unit --exporter-url --fleet --grace
  --history-token-file --hold --host-root --hostengine-port --hostengine-unit --insecure --interval
  --key-file --kubeconfig --lease-duration --link-grace --list-bearer-token-file --list-ca-file
  --list-client-cert --list-client-key --list-insecure --list-password-file --list-tls-server-name
  --list-username --listen --max-attempts --max-concurrent-percent --max-per-hour
  --max-quarantine-percent --memory-ceiling --namespace --node --notify --notify-file
  --outage-percent --password-file --platform --policy --prometheus --prometheus-bearer-token-file
  --prometheus-ca-file --prometheus-client-cert --prometheus-client-key --prometheus-insecure
  --prometheus-max-age --prometheus-password-file --prometheus-tenant --prometheus-tenant-header
  --prometheus-tls-server-name --prometheus-username --quarantine --quarantine-command
  --reboot-command --reboot-timeout --release-command --remediate --repair --reset-command
  --reset-timeout --resolv-conf --restart-command --runbook-url --selector --state-dir
  --step-timeout --test-command --timeout --tls-server-name --use-proxy --username --via -l -n
webhook: >-
  --also-gate --give-way-after --image --image-pull-policy --image-pull-secret --listen
  --tls-cert-file --tls-key-file
