import json
import re

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from deploy.local import DEPLOY, output_of
from eigenfold_service.metrics import Collector, Counters

RULES = DEPLOY / "prometheus/alerts.yaml"
CRON = '{cronjob="eigenfold-refit"}'
HEALTHY = {  # a sample every minute
    "eigenfold_ready_processes": "1x4400",
    "eigenfold_stale_processes": "0x60",
    "eigenfold_process_restarts_total": "0x40 1x20",
    'eigenfold_requests_total{code="OK"}': "0+1000x60",
    'eigenfold_requests_total{code="INVALID_ARGUMENT"}': "0+100x60",
    'eigenfold_requests_total{code="RESOURCE_EXHAUSTED"}': "0+1x60",
    'eigenfold_request_seconds_bucket{method="Project",le="0.025"}': "0+999x60",
    'eigenfold_request_seconds_bucket{method="Project",le="0.05"}': "0+1000x60",
    'eigenfold_request_seconds_bucket{method="Project",le="+Inf"}': "0+1000x60",
    'eigenfold_rows_total{outcome="ordinary"}': "0+990x60",
    'eigenfold_rows_total{outcome="novel"}': "0+10x60",
    'eigenfold_model_info{version="a"}': "1x2000",
    'eigenfold_model_info{version="b"}': "_x2000 1x2400",
    f"kube_cronjob_status_active{CRON}": "0x60",
    f"kube_cronjob_status_last_schedule_time{CRON}": "100x60",
    f"kube_cronjob_status_last_successful_time{CRON}": "200x60",
}
CASES = {  # the alert that must fire alone, and what differs from a healthy server
    "healthy": (None, {}),
    "healthy for days": (None, {}),
    "none ready": ("NotServing", {"eigenfold_ready_processes": "0x60"}),
    "all gone": ("NotServing", {"eigenfold_ready_processes": "1x10"}),
    "overloaded": ("RequestsFailing", {'eigenfold_requests_total{code="RESOURCE_EXHAUSTED"}': "0+30x60"}),
    "slow": ("Slow", {'eigenfold_request_seconds_bucket{method="Project",le="0.025"}': "0+900x60"}),
    "crashing": ("ProcessesDying", {"eigenfold_process_restarts_total": "0+1x60"}),
    "stale": ("CannotFollowStore", {"eigenfold_stale_processes": "1x60"}),
    "novel rows": ("InputHasChanged", {'eigenfold_rows_total{outcome="novel"}': "0+200x60"}),
    "one version for days": ("ModelIsOld", {'eigenfold_model_info{version="a"}': "1x4400"}),
    "re-fit failed": ("RefitFailed", {f"kube_cronjob_status_last_schedule_time{CRON}": "300x60"}),
    "no re-fit ever passed": ("RefitFailed", {f"kube_cronjob_status_last_successful_time{CRON}": "_"}),
    "re-fit running": (
        None,
        {
            f"kube_cronjob_status_last_schedule_time{CRON}": "300x60",
            f"kube_cronjob_status_active{CRON}": "1x60",
        },
    ),
}


def test_the_rules_are_valid():
    assert "SUCCESS" in output_of("promtool", "check", "rules", RULES)


def test_every_rule_has_a_case():
    assert set(re.findall(r"alert: Eigenfold(\w+)", RULES.read_text())) == {a for a, _ in CASES.values() if a}


def test_the_server_has_every_metric_that_the_rules_use():
    registry = CollectorRegistry()
    registry.register(Collector([Counters(version=b"a")]))
    exported = set(re.findall(r"^eigenfold_\w+", generate_latest(registry).decode(), re.M))
    assert set(re.findall(r"eigenfold_\w+", RULES.read_text())) <= exported


@pytest.mark.parametrize("case", CASES)
def test_the_right_alert_fires(tmp_path, case):
    alert, changes = CASES[case]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "4400m" if case.endswith("for days") else "60m",
        "exp_samples": [{"labels": f'{{alertname="Eigenfold{alert}"}}', "value": 1}] if alert else [],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "4m", "tests": [test]}
    (tmp_path / "test.yaml").write_text(json.dumps(suite))
    assert "SUCCESS" in output_of("promtool", "test", "rules", tmp_path / "test.yaml")
