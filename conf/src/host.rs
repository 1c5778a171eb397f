//! Host names and addresses.

/// As it stands before a port: an IPv6 address gets brackets.
pub fn bracketed_host(host: &str) -> String {
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.to_owned() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_bare_ipv6_address_gets_brackets() {
        let hosts = ["::1", "[::1]", "127.0.0.1", "one.example"].map(super::bracketed_host);
        assert_eq!(hosts, ["[::1]", "[::1]", "127.0.0.1", "one.example"]);
    }
}
