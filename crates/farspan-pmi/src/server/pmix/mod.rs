//! A PMIx server for one step on one node, through the site's libpmix.
//!
//! The library starts threads and can be set up only once, so this wants a process of its own.

mod facts;
mod gate;
mod upcalls;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::net::{Shutdown, SocketAddrV4, TcpStream};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use gate::Gate;
pub use gate::caller;
use socket2::Socket;

use super::World;
use crate::libpmix::{Handle, Info, Process, SONAME};

const SERVER_NAME: &str = "farspan-agent";

/// The variables that bring a rank to a listener on the loopback `port`, from which its connection
/// is to be passed to [`Server::admit`]. They need no server to be running yet.
pub fn variables(name: &str, host: &str, rank: u32, port: u16) -> Vec<(&'static str, String)> {
    let address = format!("{SERVER_NAME}.0;tcp4://127.0.0.1:{port}");
    let releases =
        ["PMIX_SERVER_URI21", "PMIX_SERVER_URI3", "PMIX_SERVER_URI4", "PMIX_SERVER_URI41"];
    let mut variables = Vec::from(releases.map(|name| (name, address.clone())));
    variables.extend([
        ("PMIX_NAMESPACE", name.into()),
        ("PMIX_RANK", rank.to_string()),
        ("PMIX_ID", format!("{name}.{rank}")),
        ("PMIX_HOSTNAME", host.into()),
        // The other stores are files, which the server would have to make in advance.
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_SECURITY_MODE", "native".into()),
    ]);
    variables
}

/// What the server's own process needs set.
pub const SERVER_VARIABLES: [(&str, &str); 5] = [
    // Finding the real topology, which it has no use for, would take most of its time.
    ("HWLOC_SYNTHETIC", "pu:1"),
    ("HWLOC_PLUGINS_PATH", ""),
    // epoll would go on watching the listener that `Gate` replaces.
    ("EVENT_NOEPOLL", "1"),
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
];

/// The step to serve.
#[derive(Debug)]
pub struct Setup {
    /// Its ranks.
    pub world: World,
    /// Its nodes, in order.
    pub hosts: Vec<String>,
    /// This node.
    pub host: String,
    /// A private directory for the files of the server and the ranks.
    pub directory: PathBuf,
}

/// What the ranks have done.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// This rank has connected.
    Joined(u32),
    /// This rank has finalised.
    Finished(u32),
    /// Every rank here is at a fence. Pass what all nodes give to [`Server::release`].
    Fence(Vec<u8>),
    /// A rank wants the step ended with an exit code and perhaps a message.
    Abort(u32, i32, String),
}

/// The running server.
pub struct Server {
    library: Handle,
    gate: Gate,
    /// Each relay holds a sender, so the channel closes when the last rank has hung up.
    relays: (mpsc::Sender<()>, mpsc::Receiver<()>),
}

type Registered = unsafe extern "C" fn(c_int, *mut c_void);

impl Server {
    /// Starts the server of the library at `preferred`, or else of the one that the loader finds.
    /// `tell` is called on another thread, before the rank in question gets its answer.
    pub fn start(
        preferred: Option<&Path>,
        setup: &Setup,
        tell: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, String> {
        let preferred = preferred.and_then(|path| CString::new(path.to_str()?).ok());
        let loaded = preferred.and_then(|path| Handle::open(&path).ok());
        let library = loaded.map_or_else(|| Handle::open(SONAME), Ok).map_err(|cause| {
            format!(
                "{cause}; install libpmix2 (Debian) or pmix (Fedora) there, add its directory to \
                 LD_LIBRARY_PATH, or use --mpi direct with the MPI's own mpirun as --starter"
            )
        })?;
        let mut me = Process { namespace: [0; 256], rank: setup.world.local.start };
        me.namespace[..255]
            .iter_mut()
            .zip(setup.world.name.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        let module = Box::leak(Box::new(upcalls::module(&setup.world, Box::new(tell))));
        let (server, step) = (facts::of_server(setup).leak(), facts::of_step(setup));
        let done =
            |call, status| library.check(call, if status == upcalls::DONE { 0 } else { status });
        // SAFETY: the signatures are those of pmix_server.h, unchanged since version 2. Given no
        // callback, the registrations return only when they have finished with their arguments.
        unsafe {
            let init: unsafe extern "C" fn(*mut *const (), *const Info, usize) -> c_int =
                library.symbol(c"PMIx_server_init")?;
            let add_step: unsafe extern "C" fn(
                *const c_char,
                c_int,
                *const Info,
                usize,
                Option<Registered>,
                *mut c_void,
            ) -> c_int = library.symbol(c"PMIx_server_register_nspace")?;
            let add_rank: unsafe extern "C" fn(
                *const Process,
                u32,
                u32,
                *const c_void,
                Option<Registered>,
                *mut c_void,
            ) -> c_int = library.symbol(c"PMIx_server_register_client")?;
            done("PMIx_server_init", init(module.as_mut_ptr(), server.as_ptr(), server.len()))?;
            let (name, here) = (me.namespace.as_ptr(), setup.world.local.len() as c_int);
            done(
                "PMIx_server_register_nspace",
                add_step(name, here, step.as_ptr(), step.len(), None, null_mut()),
            )?;
            let gate = Gate::replace(address(library, &me)?.port(), &setup.directory)
                .map_err(|error| format!("cannot close libpmix's port to other users: {error}"))?;
            let (user, group) = (libc::geteuid(), libc::getegid());
            for rank in setup.world.local.clone() {
                let status =
                    add_rank(&Process { rank, ..me }, user, group, null(), None, null_mut());
                done("PMIx_server_register_client", status)?;
            }
            Ok(Self { library, gate, relays: mpsc::channel() })
        }
    }

    /// Relays a connection whose [`caller`] is trusted.
    pub fn admit(&self, rank: TcpStream) -> io::Result<()> {
        rank.set_nodelay(true)?;
        let ends = [Socket::from(rank), self.gate.connect()?.into()].map(Arc::new);
        for side in 0..2 {
            let (from, to) = (Arc::clone(&ends[side]), Arc::clone(&ends[1 - side]));
            let relaying = self.relays.0.clone();
            std::thread::Builder::new().stack_size(128 << 10).spawn(move || {
                // Either end may vanish, which the other learns from the shutdown.
                let _ = io::copy(&mut &*from, &mut &*to);
                let _ = to.shutdown(Shutdown::Both);
                drop(relaying);
            })?;
        }
        Ok(())
    }

    /// Ends a fence, given every node's [`Event::Fence`] bytes joined together.
    pub fn release(&self, all: Vec<u8>) {
        upcalls::release(all);
    }

    /// Waits up to `patience` for the ranks to go, and removes the files that they had registered.
    pub fn finish(self, patience: Duration) {
        drop(self.relays.0);
        let _ = self.relays.1.recv_timeout(patience);
        // SAFETY: this is its signature in pmix_server.h, and `self` is not used again.
        let _ = unsafe {
            let finalize =
                self.library.symbol::<unsafe extern "C" fn() -> c_int>(c"PMIx_server_finalize");
            finalize.map(|finalize| finalize())
        };
    }
}

/// Where the server listens, which it says only in the environment that it makes for a rank.
fn address(library: Handle, rank: &Process) -> Result<SocketAddrV4, String> {
    let mut entries: *mut *mut c_char = null_mut();
    // SAFETY: on success PMIx_server_setup_fork has made an array of C strings that ends with null.
    unsafe {
        let setup_fork: unsafe extern "C" fn(*const Process, *mut *mut *mut c_char) -> c_int =
            library.symbol(c"PMIx_server_setup_fork")?;
        library.check("PMIx_server_setup_fork", setup_fork(rank, &mut entries))?;
        (0..)
            .map(|index| *entries.add(index))
            .take_while(|entry| !entry.is_null())
            .find_map(|entry| {
                CStr::from_ptr(entry).to_str().ok()?.split_once(";tcp4://")?.1.parse().ok()
            })
            .ok_or("libpmix does not listen on IPv4; see the PMIX_MCA_ptl settings".into())
    }
}
