//! The few route-netlink calls that we make, one at a time.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use ipnet::Ipv4Net;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoMacVlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage, MacVlanMode,
};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc;

/// A socket stays with the namespace that it was opened in.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        Ok(Self(socket))
    }

    /// Identifies this socket's namespace. Unlike its inode number, it is never used again.
    pub fn namespace_cookie(&self) -> io::Result<u64> {
        let (mut cookie, mut size) = (0u64, size_of::<u64>() as libc::socklen_t);
        let (fd, value) = (self.0.as_raw_fd(), (&raw mut cookie).cast());
        // SAFETY: `value` points at `size` writable bytes.
        let status = unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, value, &mut size)
        };
        nix::Error::result(status)?;
        Ok(cookie)
    }

    /// The number by which this socket can reach into `namespace` without keeping it alive.
    pub fn namespace_id(&self, namespace: &File) -> io::Result<i32> {
        let mut message = NsidMessage::default();
        message.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd().cast_unsigned()));
        let mut assign = message.clone();
        assign.attributes.push(NsidAttribute::Id(-1));
        match self.call(Message::NewNsId(assign), NLM_F_ACK) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let replies = self.call(Message::GetNsId(message), NLM_F_ACK)?;
        let mut attributes = replies.into_iter().flat_map(|reply| match reply {
            Message::NewNsId(reply) => reply.attributes,
            _ => Vec::new(),
        });
        let id = attributes.find_map(|attribute| match attribute {
            NsidAttribute::Id(id) => Some(id),
            _ => None,
        });
        id.ok_or_else(|| io::Error::other("the kernel gave the namespace no ID"))
    }

    /// The index of the link with `mac` in that namespace, if both still exist.
    pub fn find_link(&self, namespace_id: i32, mac: [u8; 6]) -> io::Result<Option<u32>> {
        let mut message = LinkMessage::default();
        message.attributes.push(LinkAttribute::IfNetnsId(namespace_id));
        let links = match self.call(Message::GetLink(message), NLM_F_DUMP) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(None),
            links => links?,
        };
        let wanted = LinkAttribute::Address(mac.into());
        Ok(links.into_iter().find_map(|link| match link {
            Message::NewLink(link) if link.attributes.contains(&wanted) => Some(link.header.index),
            _ => None,
        }))
    }

    /// Makes the link inside `namespace` and up, so that it never shows on the host.
    pub fn add_macvlan(
        &self,
        parent: u32,
        name: &str,
        mac: [u8; 6],
        namespace: &File,
    ) -> io::Result<()> {
        let mut message = LinkMessage::default();
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        message.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Link(parent),
            LinkAttribute::Address(mac.into()),
            LinkAttribute::NetNsFd(namespace.as_raw_fd()),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::MacVlan),
                LinkInfo::Data(InfoData::MacVlan(vec![InfoMacVlan::Mode(MacVlanMode::Bridge)])),
            ]),
        ];
        self.call(Message::NewLink(message), NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn delete_link(&self, namespace_id: i32, index: u32) -> io::Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        message.attributes.push(LinkAttribute::IfNetnsId(namespace_id));
        match self.call(Message::DelLink(message), NLM_F_ACK) {
            // The namespace can die at any moment, and takes the link with it.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => {
                Ok(())
            }
            deleted => deleted.map(drop),
        }
    }

    pub fn set_address(&self, index: u32, address: Ipv4Net) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = address.prefix_len();
        message.header.index = index;
        message.attributes = vec![
            AddressAttribute::Local(address.addr().into()),
            AddressAttribute::Address(address.addr().into()),
            AddressAttribute::Broadcast(address.broadcast()),
        ];
        self.call(Message::NewAddress(message), NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    /// `flags` must ask for an acknowledgement or a dump, which is what ends the replies.
    fn call(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply =
                    NetlinkMessage::<Message>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest
                    .get((reply.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                let code = match reply.payload {
                    NetlinkPayload::InnerMessage(message) => {
                        replies.push(message);
                        continue;
                    }
                    NetlinkPayload::Done(done) => done.code,
                    NetlinkPayload::Error(error) => error.raw_code(),
                    _ => continue,
                };
                return if code < 0 {
                    Err(io::Error::from_raw_os_error(-code))
                } else {
                    Ok(replies)
                };
            }
        }
    }
}
