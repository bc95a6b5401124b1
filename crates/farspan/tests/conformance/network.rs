//! What is particular to libfabric, tested on tcp.

use std::io::Write;
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use farspan::{Block, Result, SharedArray, Team, locale, on};
use farspan_fabric::Query;
use rustix::process::{Pid, Signal, kill_process};

use crate::{fails_saying, job, own_memory, says, without_the_runtime};

/// Stops a locale of this job until dropped.
struct Stopped(Pid);

impl Stopped {
    fn new(process: u32) -> Stopped {
        let pid = Pid::from_raw(process as i32).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        let is_stopped = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("stat")).unwrap().contains(") T ")
        };
        without_the_runtime(|| {
            std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().all(is_stopped)
        });
        Stopped(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        kill_process(self.0, Signal::CONT).unwrap();
    }
}

#[test]
fn nonblocking_operations_return_before_they_complete() {
    job(2, "tcp").run(|team| {
        let (array, process) = (
            SharedArray::<u8>::zeroed(team, Block(2 << 20))?,
            team.broadcast(1, std::process::id)?,
        );
        if team.rank() == 0 {
            let stopped = Stopped::new(process);
            let mut transfers = [8, 1 << 19].map(|len| {
                [array.start_write(1 << 20, vec![1; len]), array.start_read(3 << 19, vec![1; len])]
            });
            let mut call = on(locale(1), 1, |n: u8| n + 1);
            std::thread::sleep(Duration::from_millis(50));
            assert!(!call.test() && transfers.as_flattened_mut().iter_mut().all(|op| !op.test()));
            drop(stopped);
            while !call.test() {}
            for [write, read] in transfers {
                assert!(!write.wait()?.contains(&0) && !read.wait()?.contains(&1));
            }
        }
        team.barrier()
    });
}

#[test]
fn unordered_operations_to_a_stopped_locale_wait_for_it() {
    job(2, "tcp").run(|team| {
        let (array, process) = (
            SharedArray::<[u8; 1000]>::zeroed(team, Block(2))?,
            team.broadcast(1, std::process::id)?,
        );
        if team.rank() == 0 {
            let (before, stopped) = (own_memory("VmHWM"), Stopped::new(process));
            std::thread::spawn(move || (std::thread::sleep(Duration::from_millis(700)), stopped).0);
            (0..100_000).for_each(|_| array.put_unordered(1, [1; 1000]));
            assert!(own_memory("VmHWM") - before < 30 << 20, "100 MB of puts were all buffered");
        }
        team.barrier()
    });
}

/// Runs `program` under a starter that does not notice locale 1 ending.
fn unsupervised(program: impl Fn(&Team) -> Result<()>) -> Result<()> {
    // While something holds the starter's socket open, the starter sees no death. The holder starts
    // first, so that it inherits none of the provider's sockets, and waits for locale 1's parent.
    if std::env::var("PMI_RANK").is_ok_and(|rank| rank == "1") {
        let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
        let parent = format!("--pid={}", std::os::unix::process::parent_id());
        let mut holder = Command::new("tail");
        holder
            .args([&parent, "-f", "/dev/null"])
            .stdin(socket)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        std::mem::forget(holder.spawn()?);
    }
    farspan::run_spmd(program)
}

#[test]
fn a_locale_that_dies_is_named_with_no_help_from_the_starter() {
    for in_a_transfer in [true, false] {
        let program = |team: &Team| {
            let array = SharedArray::<u8>::zeroed(team, Block(2 << 20))?;
            let process = team.broadcast(1, std::process::id)?;
            if team.rank() == 0 {
                let stopped = std::mem::ManuallyDrop::new(Stopped::new(process));
                let _read = in_a_transfer.then(|| array.start_read(1 << 20, vec![0; 1 << 20]));
                kill_process(stopped.0, Signal::KILL).unwrap();
            }
            team.barrier()
        };
        job(2, "tcp").check(|| unsupervised(program), fails_saying(&["lost locale 1 on", "ended"]));
    }
}

#[test]
fn all_locales_move_on_when_a_provider_fails_to_open_on_one() {
    let main = || {
        let taken = TcpListener::bind("127.0.0.1:0")?;
        if std::env::var("PMI_RANK").is_ok_and(|rank| rank == "1") {
            for name in ["TCP_PORT_LOW", "TCP_PORT_HIGH", "NET_PORT_LOW", "NET_PORT_HIGH"] {
                // SAFETY: the harness's only other thread is waiting for this one.
                unsafe {
                    std::env::set_var(
                        format!("FI_{name}_RANGE"),
                        taken.local_addr()?.port().to_string(),
                    )
                };
            }
        }
        farspan::run_spmd(|team| {
            assert_eq!(locale(1 - team.rank()).transport(), "udp;ofi_rxd");
            Ok(())
        })
    };
    let test = farspan::Test::new(2).env("FARSPAN_TRANSPORT", "fabric").env("FARSPAN_VERBOSE", "1");
    test.env("FI_PROVIDER", "tcp,net,udp,ofi_rxm,ofi_rxd").check(main, |report| {
        assert_eq!(report.failure, None, "{}", report.output);
        says(&report.output, &["passed over tcp;ofi_rxm on lo", "locale 1 on", "cannot "]);
    });
}

/// The addresses on which this process listens for TCP.
fn listening() -> Vec<SocketAddrV4> {
    let links = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
    let sockets: Vec<_> = links.map(|link| link.display().to_string()).collect();
    let table = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let ours =
        rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])));
    ours.map(|row| {
        let (host, port) = row[1].split_once(':').unwrap();
        SocketAddrV4::new(
            u32::from_str_radix(host, 16).unwrap().to_ne_bytes().into(),
            u16::from_str_radix(port, 16).unwrap(),
        )
    })
    .collect()
}

#[test]
fn a_job_on_one_node_never_loads_libfabric_or_listens() {
    job(2, "shared").run(|team| {
        SharedArray::<u8>::zeroed(team, Block(2))?.put(1, 1);
        assert!(
            listening().is_empty()
                && !std::fs::read_to_string("/proc/self/maps")?.contains("libfabric.so")
        );
        Ok(())
    });
}

/// Sends, from an endpoint that is not the job's, packets that are right in everything but their token.
fn send_without_the_token(provider: &str, target: SocketAddrV4, victim: u64) {
    let query =
        Query { provider: Some(provider.into()), one_host: true, peers: 2, ..Query::default() };
    let mut stranger = farspan_fabric::survey(&query).unwrap().candidates[0].open(2).unwrap();
    let mut address = stranger.address().unwrap();
    address[2..4].copy_from_slice(&target.port().to_be_bytes());
    stranger.add_peer(&address).unwrap();
    let put = [8 << 8 | victim << 16, u64::MAX].map(u64::to_ne_bytes);
    // Whatever packet the target expects next from locale 0, one of these has its number.
    for number in 0..200u32 {
        let head = [&[0x5a; 16][..], &0u32.to_le_bytes(), &number.to_le_bytes()].concat();
        let padding = put.as_flattened().repeat(number as usize % 2 * 100 + 1);
        while !stranger.try_send(0, &head, &padding).unwrap() {
            stranger.poll(&mut Vec::new()).unwrap();
        }
    }
    while !stranger.is_idle() {
        stranger.poll(&mut Vec::new()).unwrap();
    }
}

#[test]
fn strangers_run_nothing_and_corrupt_nothing() {
    for provider in ["tcp", "tcp;ofi_rxm"] {
        meet_strangers(provider);
    }
}

fn meet_strangers(provider: &str) {
    // As under the launcher, where the provider's port is the only one.
    job(2, provider).env("FARSPAN_NODE_RANK", "0").run(|team| {
        let region = farspan::raw::Region::allocate(team, 4096, farspan::raw::Commit::Lazily)?;
        let (ports, victim) = team.broadcast(1, || (listening(), region.local() as u64))?;
        assert!(!ports.is_empty() && ports.iter().all(|port| port.ip().is_loopback()), "{ports:?}");
        let mut rng = fastrand::Rng::with_seed(11);
        for &port in ports.iter().filter(|_| team.rank() == 0) {
            for len in [0, 1, 7, 16, 64, 300, 5000, 100_000].repeat(5) {
                let noise: Vec<_> = (0..len).map(|_| rng.u8(..)).collect();
                // The provider may hang up first.
                let _ = TcpStream::connect(port)?.write_all(&noise);
            }
            send_without_the_token(provider, port, victim);
        }
        for _ in 0..20 {
            assert_eq!(on(locale(1 - team.rank()), 1, |n: u8| n + 1).wait()?, 2);
            team.barrier()?;
        }
        // SAFETY: the region has this many bytes, and nobody may be writing them.
        assert!(unsafe { std::slice::from_raw_parts(region.local(), 4096) } == [0; 4096]);
        Ok(())
    });
}

#[test]
fn verbosity_explains_the_choice() {
    let main = || farspan::run(|| Ok(()));
    let brief = [
        "provider tcp;ofi_rxm on lo",
        "modes:",
        "limits: inject",
        "visibility: delivery-complete",
        "atomics: by the",
    ];
    job(2, "tcp;ofi_rxm")
        .env("FARSPAN_VERBOSE", "1")
        .check(main, |report| says(&report.output, &brief));
    let full = [
        "atomics: by the network for i32, u32, i64, u64, f32, f64",
        "passed over udp",
        "listens at",
    ];
    job(2, "tcp")
        .env("FARSPAN_VERBOSE", "2")
        .env("FARSPAN_ATOMICS", "network")
        .check(main, |report| says(&report.output, &full));
    let chosen = || {
        farspan::run(|| {
            assert_eq!(locale(1).transport(), "udp;ofi_rxd");
            Ok(())
        })
    };
    farspan::Test::new(2)
        .env("FARSPAN_TRANSPORT", "fabric")
        .env("FI_PROVIDER", "udp,ofi_rxd")
        .run_main(chosen);
}
