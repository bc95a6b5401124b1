use super::*;
use crate::testing::Scripted;

const LISTING: &str = "****\n  parent cpus gpus exit\nID ID\tnrs per RS per RS status status\n ======\n\
    9 0 1 1 0 0 Running\n3 0 2 various various 137 Killed\n4 0 2 various various 1 Running\n";

/// What is killed for agents that say that they are in these steps.
fn killed(steps: &[&str]) -> Vec<String> {
    let site =
        Scripted::default().answering("jslist", 0, LISTING, "").answering("jskill", 0, "", "");
    let identity = |step: &&str| {
        vec![("JSM_NAMESPACE_RANK".into(), "0".into()), ("PMIX_NAMESPACE".into(), step.to_string())]
    };
    let agents: Vec<Identity> = steps.iter().map(identity).collect();
    named(&site, "/jsm/jsrun").unwrap().clean_up(&site, &agents);
    site.asked().into_iter().filter(|command| command.contains("jskill")).collect()
}

#[test]
fn only_a_live_step_that_every_agent_names_is_killed() {
    assert_eq!(killed(&["4", "4"]), ["/jsm/jskill 4"]);
    for unproved in [&[][..], &["3"], &["4", "9"], &["all"]] {
        assert_eq!(killed(unproved), [""; 0], "{unproved:?}");
    }
}

#[test]
fn pals_names_the_first_host_to_fail() {
    let site = Scripted::default().answering("mpiexec", 0, "mpiexec version 1.4 revision a", "");
    let said = "n2.x: rank 1 exited with code 127\nn1.x: rank 0 died from signal 15\n";
    assert_eq!(named(&site, "mpiexec").unwrap().failed_host(said).as_deref(), Some("n2.x"));
}
