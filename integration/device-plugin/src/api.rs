//! The messages of the kubelet's device plugin API, v1beta1, and gRPC's framing of them.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

#[derive(Message)]
pub struct Register {
    #[prost(string, tag = 1)]
    pub version: String,
    #[prost(string, tag = 2)]
    pub endpoint: String,
    #[prost(string, tag = 3)]
    pub resource_name: String,
}

#[derive(Message)]
pub struct Devices {
    #[prost(message, repeated, tag = 1)]
    pub devices: Vec<Device>,
}

#[derive(Message)]
pub struct Device {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(string, tag = 2)]
    pub health: String,
}

#[derive(Message)]
pub struct Allocate {
    #[prost(message, repeated, tag = 1)]
    pub containers: Vec<Ids>,
}

#[derive(Message)]
pub struct Ids {
    #[prost(string, repeated, tag = 1)]
    pub ids: Vec<String>,
}

#[derive(Message)]
pub struct Allocated {
    #[prost(message, repeated, tag = 1)]
    pub containers: Vec<Reply>,
}

#[derive(Message)]
pub struct Reply {
    #[prost(map = "string, string", tag = 1)]
    pub envs: HashMap<String, String>,
    #[prost(map = "string, string", tag = 4)]
    pub annotations: HashMap<String, String>,
    #[prost(message, repeated, tag = 5)]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Message)]
pub struct CdiDevice {
    #[prost(string, tag = 1)]
    pub name: String,
}

pub const FRAME_HEADER_BYTES: usize = 5;

pub fn frame(message: &impl Message) -> Bytes {
    let body = message.encode_to_vec();
    [&[0], &(body.len() as u32).to_be_bytes()[..], &body].concat().into()
}
