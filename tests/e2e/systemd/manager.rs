//! Stands in for systemd: it passes descriptors, hears notifications and keeps a descriptor store.

use std::{
    ffi::CString,
    fs,
    io::IoSliceMut,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixDatagram,
    },
    thread,
};

use nix::{
    errno::Errno,
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, posix_spawn},
    sys::{
        signal::{Signal, kill},
        socket::{ControlMessageOwned, MsgFlags, recv, recvmsg},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, close},
};

use crate::{
    acm::Site,
    harness::{TIMEOUT, binary, eventually},
};

/// systemd's first, after the standard three.
const FIRST: RawFd = 3;

pub(super) struct Manager {
    pub(super) site: Site,
    notifications: UnixDatagram,
    stored: Vec<(String, RawFd)>,
    running: Option<Pid>,
}

impl Manager {
    pub(super) fn new() -> Self {
        let site = Site::new();
        site.write("weftd.toml", "");
        let notifications = UnixDatagram::bind(site.path("notify")).unwrap();
        notifications.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { site, notifications, stored: Vec::new(), running: None }
    }

    /// Starts weftd in the site's folder, with these named sockets and what is stored.
    pub(super) fn start(&mut self, flags: &str, sockets: &[(&str, RawFd)]) {
        let stored = self.stored.iter().map(|(name, fd)| (name.as_str(), *fd));
        let (names, fds): (Vec<_>, Vec<_>) = sockets.iter().copied().chain(stored).unzip();
        // By way of numbers above them all, since one may be in another's place.
        let spare = fds.iter().max().unwrap_or(&0) + FIRST + 1;
        let mut actions = PosixSpawnFileActions::init().unwrap();
        for (index, &fd) in (0..).zip(&fds) {
            actions.add_dup2(fd, spare + index).unwrap();
        }
        for (index, _) in (0..).zip(&fds) {
            actions.add_dup2(spare + index, FIRST + index).unwrap();
            actions.add_close(spare + index).unwrap();
        }
        let script = format!(
            "cd {:?} && ulimit -c 0 && LISTEN_PID=$$ LISTEN_FDS={} LISTEN_FDNAMES={} NOTIFY_SOCKET=notify \
             WATCHDOG_USEC=400000 exec {:?} --config weftd.toml --state-dir state \
             --grpc \"unix:$PWD/grpc\" {flags} 2>>log",
            self.site.path(""),
            fds.len(),
            names.join(":"),
            binary("weftd"),
        );
        let words = ["sh", "-c", &script].map(|word| CString::new(word).unwrap());
        let (attributes, variables) = (PosixSpawnAttr::init().unwrap(), [c""; 0]);
        let pid = posix_spawn("/bin/sh", &actions, &attributes, &words, &variables);
        self.running = Some(pid.unwrap());
    }

    /// Obeys notifications up to one that has the line `wanted`, and gives that one.
    pub(super) fn until(&mut self, wanted: &str) -> String {
        let start = std::time::Instant::now();
        loop {
            assert!(start.elapsed() < TIMEOUT, "gave up waiting for {wanted}");
            let message = self.receive();
            if message.lines().any(|line| line == wanted) {
                return message;
            }
        }
    }

    fn receive(&mut self) -> String {
        let (mut text, mut control) = ([0; 4096], nix::cmsg_space!([RawFd; 253]));
        let (socket, mut parts) = (self.notifications.as_raw_fd(), [IoSliceMut::new(&mut text)]);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received = match recvmsg::<()>(socket, &mut parts, Some(&mut control), flags) {
            // Any test's child may end meanwhile, and SIGCHLD does not restart a read with a timeout.
            Err(Errno::EINTR) => return String::new(),
            received => received.unwrap(),
        };
        let (length, controls): (_, Vec<_>) = (received.bytes, received.cmsgs().unwrap().collect());
        let message = String::from_utf8(text[..length].into()).unwrap();
        let name = message.lines().find_map(|line| line.strip_prefix("FDNAME=")).unwrap_or("");
        if message.contains("FDSTOREREMOVE=1\n") {
            for (_, fd) in self.stored.extract_if(.., |(stored, _)| stored == name) {
                close(fd).unwrap();
            }
        }
        for control in controls {
            let ControlMessageOwned::ScmRights(fds) = control else { continue };
            assert!(message.contains("FDSTORE=1\n"), "{message}");
            let inode = |fd: RawFd| fs::read_link(format!("/proc/self/fd/{fd}")).unwrap();
            for fd in fds {
                if self.stored.iter().any(|&(_, stored)| inode(stored) == inode(fd)) {
                    close(fd).unwrap();
                } else {
                    self.stored.push((name.into(), fd));
                }
            }
        }
        message
    }

    pub(super) fn stored(&self) -> usize {
        self.stored.len()
    }

    pub(super) fn signal(&self, signal: Signal) {
        kill(self.running.unwrap(), signal).unwrap();
    }

    /// Kills weftd, and then obeys the notifications that it had sent.
    pub(super) fn crash(&mut self, signal: Signal) {
        self.signal(signal);
        waitpid(self.running.take().unwrap(), None).unwrap();
        let (socket, flags) = (self.notifications.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        while recv(socket, &mut [0], flags | MsgFlags::MSG_PEEK).is_ok() {
            self.receive();
        }
    }

    /// Gives the exit status.
    pub(super) async fn exited(&mut self) -> i32 {
        let status = eventually("weftd to exit", async || {
            let status = waitpid(self.running.unwrap(), Some(WaitPidFlag::WNOHANG)).unwrap();
            (status != WaitStatus::StillAlive).then_some(status)
        });
        let status = status.await;
        self.running = None;
        let WaitStatus::Exited(_, code) = status else { panic!("{status:?}") };
        code
    }

    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.site.path("log")).unwrap_or_default()
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if let Some(pid) = self.running {
            let _ = kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None));
        }
        for (_, fd) in self.stored.drain(..) {
            let _ = close(fd);
        }
        if thread::panicking() {
            eprintln!("---- the log of weftd ----\n{}", self.log());
        }
    }
}
