//! One connection to one broker. A call that fails or is cancelled leaves it unusable.

use std::fmt::Display;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use hydrofoil_conf::{Error, ErrorKind, Result};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;

use super::scram::Scram;
use super::settings::{Address, Login, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_REPLY_BYTES: usize = 256 << 20;

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub trait Request: Encodable + HeaderVersion {
    const KEY: ApiKey;
    const VERSION: i16;
    type Response: Decodable + HeaderVersion;
}

macro_rules! requests {
    ($($key:ident $version:literal: $request:ty => $response:ty,)*) => {$(
        impl Request for $request {
            const KEY: ApiKey = ApiKey::$key;
            const VERSION: i16 = $version;
            type Response = $response;
        }
    )*};
}

// Every Kafka from 2.2 to 4 has these versions.
requests! {
    Metadata 5: MetadataRequest => MetadataResponse,
    ListOffsets 3: ListOffsetsRequest => ListOffsetsResponse,
    Fetch 10: FetchRequest => FetchResponse,
    SaslHandshake 1: SaslHandshakeRequest => SaslHandshakeResponse,
    SaslAuthenticate 1: SaslAuthenticateRequest => SaslAuthenticateResponse,
}

pub struct Connection {
    address: Address,
    socket: Box<dyn Socket>,
    client_id: StrBytes,
    last_call: i32,
}

impl Connection {
    pub async fn open(address: &Address, settings: &Settings) -> Result<Self> {
        let connect = async {
            let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
            socket.set_nodelay(true)?;
            let Some(tls) = &settings.tls else { return Ok(Box::new(socket) as Box<dyn Socket>) };
            let name = ServerName::try_from(address.host.clone()).map_err(std::io::Error::other)?;
            Ok::<_, std::io::Error>(Box::new(tls.connect(name, socket).await?))
        };
        let socket = timeout(CONNECT_TIMEOUT, connect).await.map_err(|cause| failure(address, cause))?;
        let socket = socket.map_err(|cause| failure(address, cause))?;
        let client_id = StrBytes::from_string(settings.client_id.clone());
        let mut connection = Self { address: address.clone(), socket, client_id, last_call: 0 };
        if let Some(login) = &settings.login {
            connection.log_in(login).await?;
        }
        Ok(connection)
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        let version = R::VERSION;
        self.last_call = self.last_call.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY as i16)
            .with_request_api_version(version)
            .with_correlation_id(self.last_call)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = BytesMut::new();
        frame.put_u32(0);
        let encoded = header.encode(&mut frame, R::header_version(version));
        encoded
            .and_then(|()| request.encode(&mut frame, version))
            .map_err(|cause| Error::invalid(cause.to_string()))?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());

        let reply = timeout(CALL_TIMEOUT, self.exchange(&frame)).await;
        let failed = |cause: &dyn Display| failure(&self.address, cause);
        let mut reply = reply.map_err(|cause| failed(&cause))?.map_err(|cause| failed(&cause))?;
        let header = ResponseHeader::decode(&mut reply, R::Response::header_version(version));
        if header.map_err(|cause| failed(&cause))?.correlation_id != self.last_call {
            return Err(failed(&"its reply is to another request"));
        }
        R::Response::decode(&mut reply, version).map_err(|cause| failed(&cause))
    }

    async fn exchange(&mut self, frame: &[u8]) -> std::io::Result<Bytes> {
        self.socket.write_all(frame).await?;
        self.socket.flush().await?;
        let length = self.socket.read_u32().await? as usize;
        if length > LARGEST_REPLY_BYTES {
            return Err(std::io::Error::other("its reply is not Kafka's"));
        }
        let mut reply = vec![0; length];
        self.socket.read_exact(&mut reply).await?;
        Ok(reply.into())
    }

    async fn log_in(&mut self, login: &Login) -> Result<()> {
        let request = SaslHandshakeRequest::default().with_mechanism(StrBytes::from_static_str(login.mechanism));
        let reply = self.call(&request).await?;
        if reply.error_code != 0 {
            let offered: Vec<_> = reply.mechanisms.iter().map(StrBytes::as_str).collect();
            return Err(self.denied(format_args!(
                "it does not offer {}, but [{}]",
                login.mechanism,
                offered.join(", ")
            )));
        }
        if login.mechanism == "PLAIN" {
            return self.authenticate(format!("\0{}\0{}", login.user, login.password)).await.map(drop);
        }
        let scram = Scram::new(login, uuid::Uuid::new_v4().simple().to_string());
        let challenge = self.authenticate(scram.greeting()).await?;
        let (answer, expected) = scram.answer(&challenge).ok_or_else(|| self.denied("its challenge is malformed"))?;
        match self.authenticate(answer).await?.split(',').next() == Some(&expected) {
            true => Ok(()),
            false => Err(self.denied("it did not prove that it knows the password")),
        }
    }

    async fn authenticate(&mut self, message: String) -> Result<String> {
        let reply = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
        match reply.error_code.err() {
            Some(refusal) => Err(self.denied(refusal)),
            None => Ok(String::from_utf8_lossy(&reply.auth_bytes).into_owned()),
        }
    }

    fn denied(&self, cause: impl Display) -> Error {
        let message = format!(
            "cannot log in to Kafka broker {}: {cause}; check the \"property.sasl.\" name, password and mechanism",
            self.address
        );
        Error::new(ErrorKind::AccessDenied, message)
    }
}

fn failure(address: &Address, cause: impl Display) -> Error {
    Error::external(format!(
        "cannot talk to Kafka broker {address}: {cause}; check \"kafka_broker_list\" and \"property.security.protocol\""
    ))
}
