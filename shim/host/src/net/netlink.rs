//! A small synchronous client for route netlink.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use gpushim_config::LinkMode;
use gpushim_core::wire::link::{Link, Mark};
use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoIpVlan, InfoKind, InfoMacVlan, IpVlanMode, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage, MacVlanMode,
};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc;

/// The packets that a routing rule is for.
pub enum Source<'a> {
    Address,
    BoundTo(&'a str),
}

/// A socket keeps acting on the network namespace that it was opened in.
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
        nix::Error::result(status).map_err(|error| {
            io::Error::other(format!("gpushim needs Linux 5.14 or later: {error}"))
        })?;
        Ok(cookie)
    }

    /// An ID by which this socket can act on `namespace` later, without keeping it alive.
    pub fn namespace_id(&self, namespace: &File) -> io::Result<i32> {
        let mut message = NsidMessage::default();
        message.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd().cast_unsigned()));
        let mut assign = message.clone();
        assign.attributes.push(NsidAttribute::Id(-1));
        match self.call(Message::NewNsId(assign), 0) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let replies = self.call(Message::GetNsId(message), 0)?;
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

    /// The link with this index in that namespace, or else in this socket's.
    pub fn link(&self, namespace_id: Option<i32>, index: u32) -> io::Result<Option<Link>> {
        let replies = self.call_on_link(Message::GetLink, namespace_id, index)?;
        Ok(replies.into_iter().find_map(|reply| match reply {
            Message::NewLink(reply) => Some(describe(reply)),
            _ => None,
        }))
    }

    pub fn delete_link(&self, namespace_id: i32, index: u32) -> io::Result<()> {
        self.call_on_link(Message::DelLink, Some(namespace_id), index).map(drop)
    }

    fn call_on_link(
        &self,
        verb: fn(LinkMessage) -> Message,
        namespace_id: Option<i32>,
        index: u32,
    ) -> io::Result<Vec<Message>> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        message.attributes.extend(namespace_id.map(LinkAttribute::IfNetnsId));
        match self.call(verb(message), 0) {
            // The namespace can die at any moment, and takes the link with it.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => {
                Ok(Vec::new())
            }
            replies => replies,
        }
    }

    /// Makes the link inside `namespace`, so that it never shows on the host.
    pub fn add_child(
        &self,
        mark: Mark,
        index: u32,
        name: &str,
        mode: LinkMode,
        namespace: &File,
    ) -> io::Result<()> {
        let (kind, data) = match mode {
            LinkMode::Macvlan => {
                (InfoKind::MacVlan, InfoData::MacVlan(vec![InfoMacVlan::Mode(MacVlanMode::Bridge)]))
            }
            LinkMode::Ipvlan => {
                (InfoKind::IpVlan, InfoData::IpVlan(vec![InfoIpVlan::Mode(IpVlanMode::L2)]))
            }
        };
        let mut message = LinkMessage::default();
        message.header.index = index;
        message.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Link(mark.parent),
            LinkAttribute::Group(mark.group),
            LinkAttribute::NetNsFd(namespace.as_raw_fd()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]),
        ];
        self.call(Message::NewLink(message), NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn bring_up(&self, index: u32, mac: Option<[u8; 6]>) -> io::Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        message.attributes.extend(mac.map(|mac| LinkAttribute::Address(mac.into())));
        self.call(Message::SetLink(message), 0).map(drop)
    }

    pub fn add_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family(address.addr());
        message.header.prefix_len = address.prefix_len();
        message.header.index = index;
        message.attributes = vec![
            AddressAttribute::Local(address.addr()),
            AddressAttribute::Address(address.addr()),
        ];
        match address {
            IpNet::V4(address) => {
                message.attributes.push(AddressAttribute::Broadcast(address.broadcast()))
            }
            // The lease makes the address unique. With duplicate address detection, the container
            // could not bind to it during its first second.
            IpNet::V6(_) => message.header.flags = AddressHeaderFlags::Nodad,
        }
        self.call(Message::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    pub fn add_route(
        &self,
        table: u32,
        index: u32,
        destination: IpNet,
        gateway: Option<IpAddr>,
    ) -> io::Result<()> {
        let mut message = RouteMessage::default();
        message.header.address_family = family(destination.addr());
        message.header.destination_prefix_length = destination.prefix_len();
        message.header.protocol = RouteProtocol::Static;
        message.header.scope =
            if gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
        message.header.kind = RouteType::Unicast;
        message.attributes = vec![
            RouteAttribute::Table(table),
            RouteAttribute::Destination(destination.addr().into()),
            RouteAttribute::Oif(index),
            // With different metrics, two links can each have a route to the same network.
            RouteAttribute::Priority(index),
        ];
        message.attributes.extend(gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
        self.call(Message::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    pub fn add_rule(&self, table: u32, address: IpAddr, source: Source) -> io::Result<()> {
        const BEFORE_MAIN: u32 = 20_000;
        let mut message = RuleMessage::default();
        message.header.family = family(address);
        message.header.action = RuleAction::ToTable;
        let packets = match source {
            Source::Address => {
                message.header.src_len = IpNet::from(address).prefix_len();
                RuleAttribute::Source(address)
            }
            Source::BoundTo(name) => RuleAttribute::Oifname(name.into()),
        };
        message.attributes =
            vec![RuleAttribute::Table(table), RuleAttribute::Priority(BEFORE_MAIN), packets];
        match self.call(Message::NewRule(message), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added.map(drop),
        }
    }

    fn call(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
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

fn describe(message: LinkMessage) -> Link {
    let (mut link, mut is_child) = (Link::default(), false);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Group(group) => link.group = group,
            LinkAttribute::Address(mac) => link.mac = mac,
            LinkAttribute::Link(parent) => link.parent = Some(parent),
            LinkAttribute::LinkInfo(infos) => {
                let is_kind = |kind| infos.contains(&LinkInfo::Kind(kind));
                is_child = is_kind(InfoKind::MacVlan) || is_kind(InfoKind::IpVlan);
            }
            _ => {}
        }
    }
    Link { parent: link.parent.filter(|_| is_child), ..link }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
