# Recording rules and alerts for weft. docs/runbook.md says what to do about each alert.
groups:
  - name: weft-records
    rules:
      - record: instance:weft_connections_failed:rate5m
        expr: sum by (job, instance) (rate(weft_connections_ended_total{cause!~"closed|peer_closed|aborted|rejected"}[5m]))
      - record: instance:weft_connections_established:rate5m
        expr: sum by (job, instance) (rate(weft_connection_setup_seconds_count[5m]))
      - record: port:weft_link_errors:rate15m
        expr: |
          sum without (counter, interface) (
            rate(weft_port_errors_total{
              counter=~"symbol_error|port_rcv_errors|link_error_recovery|local_link_integrity_errors|rx_icrc_encapsulated"
            }[15m])
            or rate(weft_port_interface_errors_total{counter=~"rx_crc_errors|symbol_errors|fec_uncorrectable_blocks"}[15m])
          )
      # A driver drops its carrier at each change of MTU or queues, so a burst of those counts once.
      # The port's state stands in where its counters are saturated or hidden.
      - record: port:weft_link_losses:increase1h
        expr: |
          max without (counter, interface) (
            increase(weft_port_errors_total{counter="link_downed"}[1h])
            or (
              increase(weft_port_interface_errors_total{counter="link_down_events"}[1h])
              or ignoring (counter) changes(weft_port_interface_errors_total{counter="carrier_down_count"}[1h])
            )
            or resets(weft_port_state[1h])
          )
      - record: port:weft_sa_queries_unanswered:ratio_rate5m
        expr: |
          sum without (outcome) (rate(weft_sa_queries_total{simulated="false", outcome=~"timed_out|send_failed"}[5m]))
          / sum without (outcome) (rate(weft_sa_queries_total[5m]))
      - record: port:weft_sa_queue_seconds:p99_5m
        expr: histogram_quantile(0.99, rate(weft_sa_queue_seconds_bucket{simulated="false"}[5m]))

  - name: weft-daemon
    rules:
      - alert: WeftDown
        expr: up{job=~".*weft.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "weftd on {{ $labels.instance }} does not answer scrapes"
          runbook: docs/runbook.md#weftdown
      - alert: WeftRestarting
        expr: changes(weft_process_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "weftd on {{ $labels.instance }} keeps restarting"
          runbook: docs/runbook.md#weftrestarting
      - alert: WeftPartStuck
        expr: weft_metrics_source_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the {{ $labels.source }} part of weftd on {{ $labels.instance }} is stuck"
          runbook: docs/runbook.md#weftpartstuck
      - alert: WeftStoreFailing
        expr: increase(weft_store_writes_failed_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "weftd on {{ $labels.instance }} cannot store its {{ $labels.kind }}"
          runbook: docs/runbook.md#weftstorefailing
      - alert: WeftDiskFilling
        expr: weft_store_free_bytes < 256 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the disk of weftd's state on {{ $labels.instance }} has {{ $value | humanize1024 }}B free"
          runbook: docs/runbook.md#weftdiskfilling
      - alert: WeftFilesRunningOut
        expr: weft_process_open_fds / weft_process_max_fds > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "weftd on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its files open"
          runbook: docs/runbook.md#weftfilesrunningout
      - alert: WeftLockedMemoryRunningOut
        expr: weft_process_locked_memory_bytes / weft_process_locked_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "weftd on {{ $labels.instance }} has locked {{ $value | humanizePercentage }} of the memory that it may"
          runbook: docs/runbook.md#weftlockedmemoryrunningout
      - alert: WeftCertificateExpiring
        expr: weft_tls_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "the {{ $labels.certificate }} certificate of weftd on {{ $labels.instance }} has {{ $value | humanizeDuration }} left"
          runbook: docs/runbook.md#weftcertificateexpiring

  - name: weft-ports
    rules:
      - alert: WeftDeviceHung
        expr: weft_device_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#weftdevicehung
      - alert: WeftPortDown
        expr: weft_port_state != 4 and weft_port_expected
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} has gone down"
          runbook: docs/runbook.md#weftportdown
      - alert: WeftPortMissing
        expr: weft_port_missing
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the adapter at PCI {{ $labels.pci_address }} on {{ $labels.instance }}, which was {{ $labels.device }}, has gone"
          runbook: docs/runbook.md#weftportmissing
      - alert: WeftBondMemberDown
        expr: |
          weft_port_interface_carrier == 0 and max_over_time(weft_port_interface_carrier[1d]) == 1
          and ignoring (interface) (weft_port_state == 4 and weft_port_expected)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} has gone down, and {{ $labels.device }} runs without it"
          runbook: docs/runbook.md#weftbondmemberdown
      - alert: WeftPortSlow
        expr: |
          weft_port_rate_bytes_per_second < max_over_time(weft_port_rate_bytes_per_second[1d])
          and weft_port_state == 4 and weft_port_expected
          unless ignoring (interface) weft_port_interface_carrier == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} runs below its earlier rate"
          runbook: docs/runbook.md#weftportslow
      - alert: WeftPcieSlow
        expr: |
          weft_device_pcie_bytes_per_second < max_over_time(weft_device_pcie_bytes_per_second[1d])
          and ignoring (port) (weft_port_state == 4 and weft_port_expected)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "the PCIe link of {{ $labels.device }} on {{ $labels.instance }} has lost lanes or speed"
          runbook: docs/runbook.md#weftpcieslow
      - alert: WeftPortFlapping
        expr: port:weft_link_losses:increase1h > 2.5 and weft_port_expected
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} keeps losing its link"
          runbook: docs/runbook.md#weftportflapping
      - alert: WeftLinkErrors
        expr: port:weft_link_errors:rate15m * 60 > 1 and weft_port_expected
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} receives damaged data"
          runbook: docs/runbook.md#weftlinkerrors
      - alert: WeftCounterSaturated
        # These are the counters that the two alerts above need. Others fill up on healthy ports.
        expr: |
          weft_port_saturated{
            counter=~"symbol_error|port_rcv_errors|link_error_recovery|local_link_integrity_errors|link_downed"
          }
          and ignoring (counter) weft_port_expected
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.counter }} of {{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} is at its maximum, and hides new faults"
          runbook: docs/runbook.md#weftcountersaturated

  - name: weft-connections
    rules:
      - alert: WeftListenerDegraded
        expr: weft_listener_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "the listener {{ $labels.listener }} on {{ $labels.instance }} is degraded"
          runbook: docs/runbook.md#weftlistenerdegraded
      - alert: WeftConnectionsFailing
        expr: |
          instance:weft_connections_failed:rate5m > 0.05
          and instance:weft_connections_failed:rate5m > 0.1 * instance:weft_connections_established:rate5m
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "connections of {{ $labels.instance }} keep failing"
          runbook: docs/runbook.md#weftconnectionsfailing
      - alert: WeftFallingBack
        expr: |
          rate(weft_connection_fallbacks_total{transport="verbs"}[5m]) > 0
          and on (job, instance) weft_port_state == 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "connections of {{ $labels.instance }} keep falling back to TCP"
          runbook: docs/runbook.md#weftfallingback
      - alert: WeftConnectionLimitNear
        expr: sum by (job, instance) (weft_connections) / on (job, instance) weft_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of the connections that it may"
          runbook: docs/runbook.md#weftconnectionlimitnear

  - name: weft-sa
    rules:
      - alert: WeftSaNotAnswering
        expr: port:weft_sa_queries_unanswered:ratio_rate5m > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the SA leaves {{ $value | humanizePercentage }} of the queries of {{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} unanswered"
          runbook: docs/runbook.md#weftsanotanswering
      - alert: WeftSaBacklog
        expr: port:weft_sa_queue_seconds:p99_5m > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "path queries of {{ $labels.device }}:{{ $labels.port }} on {{ $labels.instance }} wait {{ $value | humanizeDuration }} for their turn"
          runbook: docs/runbook.md#weftsabacklog

  - name: weft-messaging
    rules:
      - alert: WeftMessagesFailing
        expr: sum by (job, instance) (rate(weft_messages_sent_total{outcome=~"failed|timed_out"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "messages from {{ $labels.instance }} keep failing"
          runbook: docs/runbook.md#weftmessagesfailing
      - alert: WeftPeersOnFallback
        expr: weft_peers_on_fallback > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} peers of {{ $labels.instance }} are off their best route"
          runbook: docs/runbook.md#weftpeersonfallback
      - alert: WeftInboxFull
        expr: weft_inbox_waiting_peers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the inbox of {{ $labels.instance }} holds its senders back"
          runbook: docs/runbook.md#weftinboxfull
      - alert: WeftProbesLost
        # A sick rail loses probes to every peer, and each of those loses only its share.
        # So it is among the worst or, beside a worse one, always well above the usual share.
        expr: >-
          weft_probe_loss_ratio > 0.005 and (
            weft_probe_loss_ratio >= scalar(max(weft_probe_loss_ratio)) / 2
            or min_over_time(weft_probe_loss_ratio[15m])
              - on (route, port) group_left () (1.5 * quantile by (route, port) (0.5, weft_probe_loss_ratio)) > 0.005
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} {{ $labels.port }} on {{ $labels.instance }} loses {{ $value | humanizePercentage }} of its probes"
          runbook: docs/runbook.md#weftprobeslost
      - alert: WeftProbeBlackHole
        expr: >-
          weft_probe_black_hole_ratio > 0
          and weft_probe_black_hole_ratio > scalar(max(weft_probe_black_hole_ratio)) / 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} {{ $labels.port }} on {{ $labels.instance }} loses full-size packets on {{ $value | humanizePercentage }} of its paths"
          runbook: docs/runbook.md#weftprobeblackhole
      - alert: WeftProbesSlow
        expr: >-
          weft_probe_recent_round_trip_seconds
            > on (route, port) group_left () (4 * quantile by (route, port) (0.5, weft_probe_recent_round_trip_seconds > 0))
          and weft_probe_recent_round_trip_seconds
            > on (route, port) group_left () (0.02 + quantile by (route, port) (0.5, weft_probe_recent_round_trip_seconds > 0))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "a round trip from {{ $labels.route }} {{ $labels.port }} on {{ $labels.instance }} takes {{ $value | humanizeDuration }}"
          runbook: docs/runbook.md#weftprobesslow

  - name: weft-jobs
    rules:
      - alert: WeftJobStalled
        expr: weft_job_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} of {{ $labels.user }} is held up on {{ $labels.instance }}"
          runbook: docs/runbook.md#weftjobstalled

  - name: weft-fleet
    rules:
      - alert: WeftIncident
        expr: max without (instance, pod) (weft_fleet_incidents{kind!="program"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.diagnosis }} on the {{ $labels.kind }} {{ $labels.node }} {{ $labels.port }}"
          runbook: docs/runbook.md#weftincident
      - alert: WeftOverBudget
        expr: weft_fleet_over_budget > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "faulty nodes still take jobs, since as many are marked as the budget allows"
          runbook: docs/runbook.md#weftoverbudget
