//! Traffic between containers on two hosts.

use gpushim_integration::host::network::add_twin;

use crate::support::*;

fn ip(lines: &str) -> Result<()> {
    lines
        .lines()
        .filter(|line| !line.trim().is_empty())
        .try_for_each(|line| run(&format!("ip {line}")).map(drop))
}

/// Starts a container that answers each TCP connection with the connections that it has.
fn serve(on_twin: &str, requests: &str) -> Result<Report> {
    let server = asking(requests)?;
    write_program(server.root().join("bin/answer"), "#!/bin/sh\nnetstat -tn | grep ESTABLISHED")?;
    server.script("nc -ll -p 7000 -e /bin/answer")?.start(&format!("{on_twin} gpushim"))?;
    let exec = |words| run(&format!("{on_twin} gpushim exec {} {words}", server.id));
    wait_until("it listens", || {
        exec("netstat -tln").is_ok_and(|sockets| sockets.contains(":7000"))
    })?;
    assert_has(&exec("ip link")?, "mtu 9000");
    exec("probe")?.parse()
}

fn host_part<'a>(report: &'a Report, interface: &str) -> &'a str {
    report.interfaces[interface].split('/').next().unwrap_or_default()
}

#[test]
fn one_configuration_serves_two_hosts_on_a_link() {
    on_host(Pairs4, || {
        let on_twin = add_twin("twin")?;
        ip(&format!(
            "-n neighbour link set {FAST_INTERFACE} netns twin
             -n twin address add 192.0.2.38/24 dev {FAST_INTERFACE}
             -n twin link set {FAST_INTERFACE} up"
        ))?;
        wait_until("the link is up", || {
            run(&format!("ip link show {FAST_INTERFACE}"))
                .is_ok_and(|link| link.contains("LOWER_UP"))
        })?;
        let server = serve(&on_twin, "gpus=0 rdma=nearest")?;
        assert_eq!(server.interfaces[FAST_INTERFACE], "10.200.38.1/16");
        let output = asking("gpus=0 rdma=nearest")?
            .script("ip link; sleep 1 | nc -w 5 10.200.38.1 7000")?
            .run()?;
        assert_has(&output, "mtu 9000");
        assert_has(&output, "10.200.37.1:");
        Ok(())
    });
}

#[test]
fn two_routed_rails_each_carry_their_own_traffic() {
    on_host(Plain, || {
        const RAILS: [&str; 2] = [FAST_INTERFACE, "enp134s0np0"];
        let on_twin = add_twin("twin")?;
        let on_router = "ip netns exec neighbour";
        // The router drops a packet that arrives on a rail other than that of its source address.
        command(&format!("{on_router} sh -c"))
            .arg("cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 1 >conf/all/rp_filter")
            .succeed()?;
        let mut daemons = Vec::new();
        for (rail, interface) in RAILS.iter().enumerate() {
            for (side, namespace) in ["", "-n twin"].iter().enumerate() {
                let (port, net) =
                    (format!("port{rail}{side}"), format!("10.{}.{side}", 100 + rail));
                ip(&format!(
                    "{namespace} link add {interface} mtu 9000 type veth peer name {port} mtu 9000 netns neighbour
                     -n neighbour address add {net}.1/24 dev {port}
                     -n neighbour link set {port} up
                     {namespace} link set {interface} up"
                ))?;
                let settings = format!(
                    "interface {port}\nstart {net}.10\nend {net}.20\nlease_file /run/{port}.leases\npidfile /run/{port}.pid\n\
                     opt subnet 255.255.255.0\nopt router {net}.1\nopt staticroutes 10.{}.0.0/16 {net}.1\n",
                    100 + rail
                );
                write(format!("/run/{port}.conf"), settings)?;
                daemons.push(format!("{on_router} busybox udhcpd -f -a 1 /run/{port}.conf"));
            }
        }
        daemons.push("/opt/cni/bin/dhcp daemon -broadcast".into());
        daemons.iter().try_for_each(|words| background(&mut command(words)).map(drop))?;
        wait_until("the DHCP client listens", || Path::new("/run/cni/dhcp.sock").exists())?;
        write(host::CONFIG, "[[network]]\ninterface = 'enp*'\nipam = { type = 'dhcp' }")?;

        let requests = format!("net={}", RAILS.join(","));
        let server = serve(&on_twin, &requests)?;
        let client = asking(&requests)?;
        client.script("sleep 600")?.start("gpushim")?;
        let in_client = |script: String| {
            command(&format!("gpushim exec {} sh -c", client.id)).arg(script).succeed()
        };
        let source: Report = in_client("probe".into())?.parse()?;
        for (rail, other) in [(RAILS[0], RAILS[1]), (RAILS[1], RAILS[0])] {
            let answer = in_client(format!("sleep 1 | nc -w 5 {} 7000", host_part(&server, rail)))?;
            assert_has(&answer, &format!("{}:", host_part(&source, rail)));
            // Across rails, the router accepts only the route in the source address's table.
            in_client(format!(
                "ping -c 1 -W 5 -I {} {}",
                host_part(&source, rail),
                host_part(&server, other)
            ))?;
        }
        Ok(())
    });
}

#[test]
fn an_ipam_plugins_routes_leave_the_containers_default_alone() {
    on_host(Pairs4, || {
        let ranges =
            "[[{ subnet = '10.9.0.0/24', gateway = '10.9.0.1' }], [{ subnet = 'fd00:9::/64' }]]";
        let routes = "[{ dst = '0.0.0.0/0' }, { dst = '10.8.0.0/16' }, { dst = 'fd00:8::/48' }]";
        configure(&format!(
            "[[network]]\ninterface = 'enp*'\nipam = {{ type = 'host-local', ranges = {ranges}, routes = {routes} }}"
        ))?;
        run("ip netns add pod")?;
        asking("rdma=nearest")?.share_namespace("network", Some("/run/netns/pod"))?.run()?;
        let main = run("ip -n pod route")?;
        assert!(!main.contains("default") && main.contains("10.8.0.0/16 via 10.9.0.1"), "{main}");
        assert_has(&run("ip -n pod route get 203.0.113.9 from 10.9.0.2")?, "via 10.9.0.1");
        assert_has(
            &run(&format!("ip -n pod route get 203.0.113.9 oif {FAST_INTERFACE}"))?,
            "via 10.9.0.1",
        );
        assert_has(&run("ip -n pod route get fd00:7::1 from fd00:9::2")?, "via fd00:9::1");
        Ok(())
    });
}

/// Installs an IPAM plugin that returns `result`, and logs each call with the container's link count.
fn fake_plugin(name: &str, result: &Value) -> Result<()> {
    let links = "$(nsenter --net=/run/pinned ip -o link | grep -c enp)";
    let script = format!("#!/bin/sh\necho $CNI_COMMAND {links} >>/run/calls; echo '{result}'");
    write_program(format!("/run/plugins/{name}"), script)?;
    write(
        host::CONFIG,
        format!(
            "cni_dirs = ['/run/plugins']\n[[network]]\ninterface = 'enp*'\nipam = {{ type = '{name}' }}"
        ),
    )
}

#[test]
fn a_dhcp_lease_goes_back_over_its_link_once_the_engine_drops_the_namespace() {
    on_host(Pairs4, || {
        fake_plugin("dhcp", &json!({ "ips": [{ "address": "10.9.0.5/24" }] }))?;
        run("ip netns add pod")?;
        // This bind keeps the namespace alive, as the DHCP daemon does.
        install("/run/netns/pod", "/run/pinned")?;
        asking("rdma=nearest")?.share_namespace("network", Some("/run/netns/pod"))?.run()?;
        assert_eq!(fs::read_to_string("/run/calls")?, "ADD 1\n");
        assert_eq!(
            run(&format!(
                "ip netns exec pod cat /proc/sys/net/ipv4/conf/{FAST_INTERFACE}/arp_notify"
            ))?,
            "1\n"
        );
        run("ip netns delete pod")?;
        asking("rdma=nearest")?.run()?;
        assert!(fs::read_to_string("/run/calls")?.starts_with("ADD 1\nDEL 1\nDEL 0\n"));
        assert_eq!(names("/run/gpushim/net/links"), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_host_route_leads_to_the_gateway_and_ipv6_is_turned_on_for_the_link() {
    on_host(Pairs4, || {
        let ips = json!([{ "address": "10.9.0.5/32", "gateway": "10.9.0.1" }, { "address": "fd00:9::5/64" }]);
        fake_plugin("routed", &json!({ "ips": ips, "routes": [{ "dst": "10.9.0.1/32" }] }))?;
        run("ip netns add pod")?;
        command("ip netns exec pod sh -c")
            .arg("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
            .succeed()?;
        asking("rdma=nearest")?.share_namespace("network", Some("/run/netns/pod"))?.run()?;
        assert_has(&run("ip -n pod route get 203.0.113.9 from 10.9.0.5")?, "via 10.9.0.1");
        assert_has(&run("ip -n pod address")?, "fd00:9::5");

        fake_plugin("whereabouts", &json!({}))?;
        assert_refused(&asking("rdma=nearest")?, "only to pods")
    });
}
