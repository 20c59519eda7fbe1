use super::*;
use crate::tracker::Record;

#[test]
fn a_fault_is_one_incident_from_its_first_sighting_to_its_last() {
    let (mut run, bad, good) = (Run::new(), round(8, [link_down(1)]), round(8, []));
    assert_eq!(run.spend(10, &bad).spend(90, &good).history(), [], "it did not last");
    run.spend(30, &bad).spend(60, &good).spend(10, &bad);
    assert_eq!(run.spend(85, &good).history(), [("link.down", 100, None)]);
    assert_eq!(run.spend(10, &good).history(), [("link.down", 100, Some(195))]);
    assert_eq!(run.spend(15, &bad).history()[1], ("link.down", 295, None));
}

#[test]
fn the_loss_that_an_outage_leaves_is_no_incident_unless_it_stays() {
    let loss = round(8, [sighting(Id::PathLoss, subject::node("n1"))]);
    let mut run = Run::new();
    run.spend(30, &round(8, [link_down(1)])).spend(65, &loss);
    assert_eq!(run.history(), [("link.down", 0, None)]);
    let both = [("link.down", 0, Some(25)), ("path.loss", 125, None)];
    assert_eq!(run.spend(60, &loss).history(), both);
}

#[test]
fn an_unknown_fault_must_last_a_minute() {
    let (mut run, unknown) =
        (Run::new(), round(8, [sighting(Id::Unknown, subject::program("n1", ""))]));
    assert_eq!(run.spend(60, &unknown).history(), []);
    assert_eq!(run.spend(5, &unknown).history(), [("unknown", 0, None)]);
}

#[test]
fn jobs_join_the_incident_of_their_cause_and_one_with_its_own_fault_has_its_own() {
    let path = subject::path(("n2", "mlx5_0:1"), ("n1", "mlx5_0:1"));
    let verdicts = [
        link_down(1),
        verdict(Id::LinkDown, subject::port("n1", "mlx5_0:1"), "slurm:1"),
        verdict(Id::PathLoss, path, "slurm:2"),
        verdict(Id::JobMemlock, subject::program("n1", ""), "slurm:3"),
    ];
    let mut run = Run::new();
    run.spend(15, &round(8, [link_down(1)])).spend(15, &round(8, verdicts));
    assert_eq!(run.history(), [("link.down", 0, None), ("job.memlock", 15, None)]);
    assert_eq!(run.stored[&1].jobs, ["slurm:1", "slurm:2"]);
    assert_eq!(run.stored[&2].jobs, ["slurm:3"]);
}

#[test]
fn an_incident_does_not_end_while_its_fault_could_not_be_seen() {
    for missed in [1..2, 0..8] {
        let mut run = Run::new();
        run.spend(30, &round(8, [link_down(1)])).spend(600, &without(round(8, []), missed));
        assert_eq!(run.history(), [("link.down", 0, None)]);
        assert_eq!(run.spend(100, &round(8, [])).history(), [("link.down", 0, Some(25))]);
    }
}

#[test]
fn a_restart_goes_on_with_the_open_incidents_and_their_numbers() {
    let mut run = Run::new();
    run.spend(30, &round(8, [link_down(1), link_down(2)]));
    let open: Vec<Record> = run.tracker.open().map(|it| it.record.clone()).collect();
    run.now = 1000;
    run.tracker = Tracker::new(open, 2, UNIX_EPOCH + Duration::from_secs(1000));
    run.spend(100, &round(8, [link_down(2), link_down(3)]));
    let expected = [("link.down", 0, Some(25)), ("link.down", 0, None), ("link.down", 1000, None)];
    assert_eq!(run.history(), expected);
}
