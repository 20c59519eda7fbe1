# For `promtool test rules`. In each case one alert fires, for the nodes that it lists. Other nodes
# come close to it, and stay quiet. Samples are a minute apart.
rule_files: [rules.yml]
group_eval_order: [weft-records]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="sick", job="weft"}', values: 0x20}
      - {series: 'up{instance="well", job="weft"}', values: 1x16 0x3}
      - {series: 'up{instance="other", job="node"}', values: 0x20}
    promql_expr_test:
      - &firing
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="WeftDown", instance="sick"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'weft_process_start_time_seconds{instance="sick"}', values: 1x5 2x5 3x5 4x2}
      - {series: 'weft_process_start_time_seconds{instance="well"}', values: 1x10 2x9}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftRestarting", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_metrics_source_up{instance="sick"}', values: 0x20}
      - {series: 'weft_metrics_source_up{instance="well"}', values: 1x17 0x2}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPartStuck", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_store_writes_failed_total{instance="sick"}', values: 0x15 1x4}
      - {series: 'weft_store_writes_failed_total{instance="well"}', values: 0 1x19}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftStoreFailing", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_store_free_bytes{instance="sick"}', values: 200e6x20}
      - {series: 'weft_store_free_bytes{instance="well"}', values: 300e6x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftDiskFilling", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_process_open_fds{instance="sick"}', values: 950x20}
      - {series: 'weft_process_open_fds{instance="well"}', values: 850x20}
      - {series: 'weft_process_max_fds{instance="sick"}', values: 1000x20}
      - {series: 'weft_process_max_fds{instance="well"}', values: 1000x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftFilesRunningOut", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_process_locked_memory_bytes{instance="sick"}', values: 95x20}
      - {series: 'weft_process_locked_memory_bytes{instance="well"}', values: 95x20}
      - {series: 'weft_process_locked_memory_limit_bytes{instance="sick"}', values: 100x20}
      - {series: 'weft_process_locked_memory_limit_bytes{instance="well"}', values: 200x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftLockedMemoryRunningOut", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_tls_certificate_expiry_timestamp_seconds{instance="sick"}', values: 600000x20}
      - {series: 'weft_tls_certificate_expiry_timestamp_seconds{instance="well"}', values: 610000x20}
      - {series: 'weft_tls_certificate_expiry_timestamp_seconds{instance="renewed"}', values: 600000x17 7776000x2}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftCertificateExpiring", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_device_up{instance="sick"}', values: 0x20}
      - {series: 'weft_device_up{instance="well"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftDeviceHung", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_port_state{instance="sick"}', values: 1x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_port_expected{instance="well"}', values: 1x20}
      - {series: 'weft_port_state{instance="uncabled"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPortDown", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_port_missing{instance="sick"}', values: 1x20}
      - {series: 'weft_port_missing{instance="reloaded"}', values: _x17 1x3}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPortMissing", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_port_interface_carrier{instance="sick", interface="eth1"}', values: 1x5 0x14}
      - {series: 'weft_port_rate_bytes_per_second{instance="sick"}', values: 200x5 100x14}
      - {series: 'weft_port_interface_carrier{instance="uncabled", interface="eth1"}', values: 0x20}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="uncabled"}', values: 4x20}
      - {series: 'weft_port_expected{instance="uncabled"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftBondMemberDown", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_port_rate_bytes_per_second{instance="sick"}', values: 200x5 50x14}
      - {series: 'weft_port_rate_bytes_per_second{instance="well"}', values: 0x5 200x14}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_port_expected{instance="well"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPortSlow", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_device_pcie_bytes_per_second{instance="sick"}', values: 64x5 16x14}
      - {series: 'weft_port_state{instance="sick", port="1"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick", port="1"}', values: 1x20}
      - {series: 'weft_device_pcie_bytes_per_second{instance="uncabled"}', values: 64x5 16x14}
      - {series: 'weft_port_state{instance="uncabled", port="1"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPcieSlow", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_port_errors_total{instance="sick", counter="link_downed"}', values: 0x5 1x5 2x5 3x2}
      - {series: 'weft_port_errors_total{instance="well", counter="link_downed"}', values: 7x10 8x9}
      - {series: 'weft_port_interface_errors_total{instance="ethernet", counter="link_down_events"}', values: 0x10 3x9}
      - {series: 'weft_port_interface_errors_total{instance="older", counter="carrier_down_count"}', values: 1x5 2x5 3x5 4x2}
      - {series: 'weft_port_state{instance="pod"}', values: 4x4 1 4x4 1 4x4 1 4x2}
      - {series: 'weft_port_expected{instance="pod"}', values: 1x20}
      - {series: 'weft_port_interface_errors_total{instance="tuned", counter="carrier_down_count"}', values: 1x5 2x5 3x5 4x2}
      - {series: 'weft_port_interface_errors_total{instance="tuned", counter="link_down_events"}', values: 0x20}
      - {series: 'weft_port_interface_errors_total{instance="rebooted", counter="carrier_down_count"}', values: 9x5 1 5x13}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_port_expected{instance="well"}', values: 1x20}
      - {series: 'weft_port_state{instance="ethernet"}', values: 4x20}
      - {series: 'weft_port_expected{instance="ethernet"}', values: 1x20}
      - {series: 'weft_port_state{instance="older"}', values: 4x20}
      - {series: 'weft_port_expected{instance="older"}', values: 1x20}
      - {series: 'weft_port_state{instance="tuned"}', values: 4x20}
      - {series: 'weft_port_expected{instance="tuned"}', values: 1x20}
      - {series: 'weft_port_state{instance="rebooted"}', values: 4x20}
      - {series: 'weft_port_expected{instance="rebooted"}', values: 1x20}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="WeftPortFlapping", instance="sick"}', value: 1}
          - {labels: '{alertname="WeftPortFlapping", instance="ethernet"}', value: 1}
          - {labels: '{alertname="WeftPortFlapping", instance="older"}', value: 1}
          - {labels: '{alertname="WeftPortFlapping", instance="pod"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'weft_port_errors_total{instance="sick", counter="symbol_error"}', values: 0+5x20}
      - {series: 'weft_port_errors_total{instance="well", counter="symbol_error"}', values: 900x20}
      - {series: 'weft_port_errors_total{instance="well", counter="out_of_sequence"}', values: 0+5x20}
      - {series: 'weft_port_interface_errors_total{instance="ethernet", counter="fec_uncorrectable_blocks"}', values: 0+5x20}
      - {series: 'weft_port_interface_errors_total{instance="well", counter="rx_length_errors"}', values: 0+5x20}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_port_expected{instance="well"}', values: 1x20}
      - {series: 'weft_port_state{instance="ethernet"}', values: 4x20}
      - {series: 'weft_port_expected{instance="ethernet"}', values: 1x20}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="WeftLinkErrors", instance="sick"}', value: 1}
          - {labels: '{alertname="WeftLinkErrors", instance="ethernet"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'weft_port_saturated{instance="sick", counter="symbol_error"}', values: 1x20}
      - {series: 'weft_port_saturated{instance="well", counter="port_xmit_wait"}', values: 1x20}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_expected{instance="sick"}', values: 1x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_port_expected{instance="well"}', values: 1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftCounterSaturated", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_listener_degraded{instance="sick"}', values: 1x20}
      - {series: 'weft_listener_degraded{instance="well"}', values: 1x3 0x16}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftListenerDegraded", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_connections_ended_total{instance="sick", cause="unreachable"}', values: 0+30x20}
      - {series: 'weft_connections_ended_total{instance="well", cause="unreachable"}', values: 0+5x20}
      - {series: 'weft_connections_ended_total{instance="well", cause="rejected"}', values: 0+90x20}
      - {series: 'weft_connection_setup_seconds_count{instance="sick"}', values: 0+100x20}
      - {series: 'weft_connection_setup_seconds_count{instance="well"}', values: 0+100x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftConnectionsFailing", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_connection_fallbacks_total{instance="sick", transport="verbs"}', values: 0+1x20}
      - {series: 'weft_connection_fallbacks_total{instance="well", transport="verbs"}', values: 0 1x19}
      - {series: 'weft_port_state{instance="sick"}', values: 4x20}
      - {series: 'weft_port_state{instance="well"}', values: 4x20}
      - {series: 'weft_connection_fallbacks_total{instance="portless", transport="verbs"}', values: 0+1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftFallingBack", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_connections{instance="sick", transport="verbs"}', values: 50x20}
      - {series: 'weft_connections{instance="well", transport="verbs"}', values: 50x20}
      - {series: 'weft_connections{instance="sick", transport="sockets"}', values: 45x20}
      - {series: 'weft_connections{instance="well", transport="sockets"}', values: 35x20}
      - {series: 'weft_connections_limit{instance="sick"}', values: 100x20}
      - {series: 'weft_connections_limit{instance="well"}', values: 100x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftConnectionLimitNear", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_sa_queries_total{instance="sick", simulated="false", outcome="timed_out"}', values: 0+20x20}
      - {series: 'weft_sa_queries_total{instance="well", simulated="false", outcome="timed_out"}', values: 0+5x20}
      - {series: 'weft_sa_queries_total{instance="sick", simulated="false", outcome="answered"}', values: 0+80x20}
      - {series: 'weft_sa_queries_total{instance="well", simulated="false", outcome="answered"}', values: 0+95x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftSaNotAnswering", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_sa_queue_seconds_bucket{instance="sick", simulated="false", le="5"}', values: 0+50x20}
      - {series: 'weft_sa_queue_seconds_bucket{instance="well", simulated="false", le="5"}', values: 0+100x20}
      - {series: 'weft_sa_queue_seconds_bucket{instance="sick", simulated="false", le="10"}', values: 0+100x20}
      - {series: 'weft_sa_queue_seconds_bucket{instance="well", simulated="false", le="10"}', values: 0+100x20}
      - {series: 'weft_sa_queue_seconds_bucket{instance="sick", simulated="false", le="+Inf"}', values: 0+100x20}
      - {series: 'weft_sa_queue_seconds_bucket{instance="well", simulated="false", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftSaBacklog", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_messages_sent_total{instance="sick", outcome="failed"}', values: 0+1x20}
      - {series: 'weft_messages_sent_total{instance="well", outcome="delivered"}', values: 0+1x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftMessagesFailing", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_peers_on_fallback{instance="sick"}', values: 2x20}
      - {series: 'weft_peers_on_fallback{instance="well"}', values: 0x10 2x9}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftPeersOnFallback", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_inbox_waiting_peers{instance="sick"}', values: 1x20}
      - {series: 'weft_inbox_waiting_peers{instance="well"}', values: 0x15 1x4}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftInboxFull", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_probe_loss_ratio{instance="sick"}', values: 0.4x20}
      - {series: 'weft_probe_loss_ratio{instance="neighbour"}', values: 0.05x20}
      - {series: 'weft_probe_loss_ratio{instance="well"}', values: 0x17 0.3x2}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftProbesLost", instance="sick"}', value: 1}]}

  # The threshold is that of `weftctl mesh`.
  - interval: 1m
    input_series:
      - {series: 'weft_probe_loss_ratio{instance="sick"}', values: 0.006x20}
      - {series: 'weft_probe_loss_ratio{instance="well"}', values: 0.004x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftProbesLost", instance="sick"}', value: 1}]}

  # A dead rail hides no lossy one. Its neighbours lose their share, always or during its turns.
  - interval: 1m
    input_series:
      - {series: 'weft_probe_loss_ratio{instance="dead"}', values: 1x20}
      - {series: 'weft_probe_loss_ratio{instance="sick"}', values: 0.11x20}
      - {series: 'weft_probe_loss_ratio{instance="neighbour1"}', values: 0.06x20}
      - {series: 'weft_probe_loss_ratio{instance="neighbour2"}', values: 0.06x20}
      - {series: 'weft_probe_loss_ratio{instance="neighbour3"}', values: 0.06x20}
      - {series: 'weft_probe_loss_ratio{instance="neighbour4"}', values: 0.07x20}
      - {series: 'weft_probe_loss_ratio{instance="unlucky"}', values: 0x10 0.25x9}
      - {series: 'weft_probe_loss_ratio{instance="well1"}', values: 0x20}
      - {series: 'weft_probe_loss_ratio{instance="well2"}', values: 0x20}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="WeftProbesLost", instance="dead"}', value: 1}
          - {labels: '{alertname="WeftProbesLost", instance="sick"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'weft_probe_black_hole_ratio{instance="sick"}', values: 1x20}
      - {series: 'weft_probe_black_hole_ratio{instance="neighbour"}', values: 0.5x20}
      - {series: 'weft_probe_black_hole_ratio{instance="well"}', values: 0x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftProbeBlackHole", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_probe_recent_round_trip_seconds{instance="sick"}', values: 0.05x20}
      - {series: 'weft_probe_recent_round_trip_seconds{instance="far"}', values: 0.002x20}
      - {series: 'weft_probe_recent_round_trip_seconds{instance="well1"}', values: 0.00002x20}
      - {series: 'weft_probe_recent_round_trip_seconds{instance="well2"}', values: 0.00002x20}
      - {series: 'weft_probe_recent_round_trip_seconds{instance="well3"}', values: 0.00002x20}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftProbesSlow", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_job_stalled{instance="sick"}', values: 1x20}
      - {series: 'weft_job_stalled{instance="well"}', values: 0x17 1x2}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftJobStalled", instance="sick"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'weft_fleet_incidents{instance="a", kind="port", node="sick", port="mlx5_0:1"}', values: 1x20}
      - {series: 'weft_fleet_incidents{instance="b", kind="port", node="sick", port="mlx5_0:1"}', values: 1x20}
      - {series: 'weft_fleet_incidents{instance="a", kind="program", node="well"}', values: 1x20}
    promql_expr_test:
      - <<: *firing
        expr: count by (alertname, node, port) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="WeftIncident", node="sick", port="mlx5_0:1"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'weft_fleet_over_budget{instance="sick"}', values: 2x20}
      - {series: 'weft_fleet_over_budget{instance="well"}', values: 0x17 1x2}
    promql_expr_test:
      - {<<: *firing, exp_samples: [{labels: '{alertname="WeftOverBudget", instance="sick"}', value: 1}]}
