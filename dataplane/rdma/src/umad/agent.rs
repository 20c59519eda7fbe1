use std::{
    ffi::{CString, c_int, c_long},
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use super::sys;

/// The size of a MAD on the wire.
pub const MAD_SIZE: usize = 256;

/// Where a MAD goes on the local subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub lid: u16,
    pub service_level: u8,
    pub queue_pair: u32,
    pub qkey: u32,
    /// An index into the sending port's P_Key table.
    pub pkey_index: u16,
    /// The kernel refuses a MAD without one on RoCE, and on a port that needs a global route.
    pub global: Option<GlobalAddress>,
}

/// The fields of a MAD's global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalAddress {
    pub destination: [u8; 16],
    /// An index into the sending port's GID table.
    pub source_index: u8,
    pub hop_limit: u8,
}

/// What came back for a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    /// A MAD, which may be shorter than [`MAD_SIZE`].
    Mad(Vec<u8>),
    /// The start of a request that got no reply: at least its 24-byte header.
    Unanswered(Vec<u8>),
}

/// Why a port cannot send MADs.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the port has no umad device: load the ib_umad module")]
    NoUmadDevice,
    #[error("its umad device is missing from /dev/infiniband: in a container, pass it in")]
    NoDeviceNode,
    #[error("this user may not open its umad device in /dev/infiniband: grant access to it")]
    PermissionDenied,
    #[error("its umad device cannot be opened: {0}")]
    Open(io::Error),
    #[error("the kernel refused a management agent: {0}")]
    Register(io::Error),
}

/// An open port, which sends the requests of some management classes and receives their
/// replies. One thread may wait in [`Agent::receive`] while others send.
#[derive(Debug)]
pub struct Agent {
    port: OpenPort,
    /// The kernel's agent for each class. The kernel reuses ids, so this is locked while one is used.
    classes: Mutex<Vec<(Class, c_int)>>,
}

#[derive(Clone, Copy, Debug)]
struct Class {
    number: u8,
    version: u8,
    methods: c_long,
}

#[derive(Debug)]
struct OpenPort(c_int);

impl OpenPort {
    /// Returns the id of the kernel's new agent.
    fn register(&self, Class { number, version, methods }: Class) -> io::Result<c_int> {
        let mut mask = [0; 16 / size_of::<c_long>()];
        mask[0] = methods;
        // SAFETY: the port is open and `mask` has the 128 bits that are read. Without RMPP, nothing
        // longer than one MAD is ever received.
        match unsafe {
            sys::umad_register(self.0, number.into(), version.into(), 0, mask.as_mut_ptr())
        } {
            id @ 0.. => Ok(id),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for OpenPort {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours and is closed once. Closing it unregisters its agents.
        unsafe { sys::umad_close_port(self.0) };
    }
}

#[repr(C)]
struct Packet {
    header: sys::UserMad,
    mad: [u8; MAD_SIZE],
}

impl Agent {
    pub fn open(device: &str, port: u8, class: u8, class_version: u8) -> Result<Self, OpenError> {
        Self::serving(device, port, class, class_version, 0)
    }

    /// Also receives the requests whose methods have their bit set in `methods`.
    fn serving(
        device: &str,
        port: u8,
        class: u8,
        class_version: u8,
        methods: c_long,
    ) -> Result<Self, OpenError> {
        let device = CString::new(device).map_err(|_| OpenError::NoUmadDevice)?;
        if sys::umad_init() < 0 {
            return Err(OpenError::NoUmadDevice);
        }
        // SAFETY: `device` is a C string.
        let port = match unsafe { sys::umad_open_port(device.as_ptr(), port.into()) } {
            descriptor @ 0.. => OpenPort(descriptor),
            // Only EIO means that open(2) was tried, and has left its cause in errno.
            code if code == -libc::EIO => {
                let error = io::Error::last_os_error();
                return Err(match error.kind() {
                    io::ErrorKind::NotFound => OpenError::NoDeviceNode,
                    io::ErrorKind::PermissionDenied => OpenError::PermissionDenied,
                    _ => OpenError::Open(error),
                });
            }
            _ => return Err(OpenError::NoUmadDevice),
        };
        // The header is shorter where the kernel cannot choose a P_Key, and `Packet` would not fit.
        if sys::umad_size() != size_of::<sys::UserMad>() {
            return Err(OpenError::Open(io::ErrorKind::Unsupported.into()));
        }
        let class = Class { number: class, version: class_version, methods };
        let id = port.register(class).map_err(OpenError::Register)?;
        Ok(Self { port, classes: Mutex::new(vec![(class, id)]) })
    }

    /// Lets it send the requests of another class too.
    pub fn add_class(&mut self, class: u8, class_version: u8) -> io::Result<()> {
        let class = Class { number: class, version: class_version, methods: 0 };
        let id = self.port.register(class)?;
        self.classes().push((class, id));
        Ok(())
    }

    pub fn has_class(&self, class: u8) -> bool {
        self.classes().iter().any(|(it, _)| it.number == class)
    }

    /// Cancels every outstanding or queued request of a class, by replacing the kernel's agent for
    /// it. Nothing more comes back for them. After a failure, the class is gone.
    pub fn cancel(&self, class: u8) -> io::Result<()> {
        let mut classes = self.classes();
        let index = classes.iter().position(|(it, _)| it.number == class);
        let (class, id) = classes.swap_remove(index.ok_or(io::ErrorKind::Unsupported)?);
        // SAFETY: the port is open, and the call takes no pointer.
        if unsafe { sys::umad_unregister(self.port.0, id) } < 0 {
            return Err(io::Error::last_os_error());
        }
        classes.push((class, self.port.register(class)?));
        Ok(())
    }

    fn classes(&self) -> MutexGuard<'_, Vec<(Class, c_int)>> {
        self.classes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a request once. The kernel overwrites the upper half of its transaction id, refuses
    /// one whose id is still awaited, and passes a reply on only within `reply_window`.
    pub fn send(
        &self,
        to: &Address,
        mad: &[u8; MAD_SIZE],
        reply_window: Duration,
    ) -> io::Result<()> {
        self.send_raw(to.raw(), mad, milliseconds(reply_window))
    }

    fn send_raw(&self, addr: sys::MadAddr, mad: &[u8; MAD_SIZE], timeout: c_int) -> io::Result<()> {
        let classes = self.classes();
        let agent = classes.iter().find(|(class, _)| class.number == mad[1]);
        let &(_, id) = agent.ok_or(io::ErrorKind::Unsupported)?;
        let mut packet = Packet { header: sys::UserMad { addr, ..Default::default() }, mad: *mad };
        let buffer = (&raw mut packet).cast();
        // SAFETY: `packet` is a header of `umad_size` bytes, followed by `MAD_SIZE` bytes.
        match unsafe { sys::umad_send(self.port.0, id, buffer, MAD_SIZE as c_int, timeout, 0) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Waits for the next MAD. Returns `None` after `timeout`, or sooner if a signal arrives.
    pub fn receive(&self, timeout: Duration) -> io::Result<Option<Received>> {
        let mut packet = Packet { header: sys::UserMad::default(), mad: [0; MAD_SIZE] };
        let mut length = MAD_SIZE as c_int;
        let buffer = (&raw mut packet).cast();
        // SAFETY: `packet` has room for a header of `umad_size` bytes and `length` more, and any
        // bytes are valid in it.
        if unsafe { sys::umad_recv(self.port.0, buffer, &mut length, milliseconds(timeout)) } < 0 {
            let error = io::Error::last_os_error();
            return match error.raw_os_error() {
                Some(libc::ETIMEDOUT | libc::EINTR | libc::EAGAIN) => Ok(None),
                _ => Err(error),
            };
        }
        let mad = packet.mad[..(length as usize).min(MAD_SIZE)].to_vec();
        Ok(Some(match packet.header.status {
            0 => Received::Mad(mad),
            _ => Received::Unanswered(mad),
        }))
    }
}

impl Address {
    fn raw(&self) -> sys::MadAddr {
        let route = self.global.unwrap_or_default();
        sys::MadAddr {
            qpn: self.queue_pair.to_be(),
            qkey: self.qkey.to_be(),
            lid: self.lid.to_be(),
            sl: self.service_level,
            pkey_index: self.pkey_index,
            grh_present: self.global.is_some().into(),
            gid: route.destination,
            gid_index: route.source_index,
            hop_limit: route.hop_limit,
            ..Default::default()
        }
    }
}

/// Never 0, which libibumad takes to mean that no reply is expected.
fn milliseconds(duration: Duration) -> c_int {
    duration.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX).max(1)
}

#[cfg(test)]
mod tests;
