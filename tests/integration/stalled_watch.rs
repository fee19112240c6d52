//! Tests that a suspension takes effect although the watch that should report it has stalled.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::support::*;

/// Starts a proxy that passes plain HTTP on to `upstream`, but never answers a watch of the project state. Returns the
/// proxy's port.
fn stalling_proxy(upstream: String) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(mut server) = TcpStream::connect(&upstream) else { continue };
            let mut from_server = server.try_clone().unwrap();
            let mut to_client = client.try_clone().unwrap();
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut from_server, &mut to_client);
                let _ = to_client.shutdown(Shutdown::Both);
            });
            std::thread::spawn(move || {
                let mut buffer = [0; 16384];
                while let Ok(length @ 1..) = client.read(&mut buffer) {
                    let request = String::from_utf8_lossy(&buffer[..length]);
                    let is_project_state_watch = request.contains("name%3Dproject.") && request.contains("watch=true");
                    if !is_project_state_watch && server.write_all(&buffer[..length]).is_err() {
                        break;
                    }
                }
                let _ = server.shutdown(Shutdown::Both);
            });
        }
    });
    port
}

#[test]
fn a_suspension_and_its_end_take_effect_while_the_ledgers_watch_is_stalled() {
    let mut world = World::new();
    let proxy = Background::start(&world, "kubectl proxy --port 0");
    proxy.await_log("Starting to serve on ");
    let port = stalling_proxy(proxy.log().trim().rsplit(' ').next().unwrap().to_owned());
    let kubeconfig = world.home().join("through-proxy");
    let cluster = format!("clusters: [{{name: it, cluster: {{server: 'http://127.0.0.1:{port}'}}}}]");
    let context = "contexts: [{name: it, context: {cluster: it, user: it}}]\ncurrent-context: it";
    std::fs::write(&kubeconfig, format!("{cluster}\n{context}\nusers: [{{name: it, user: {{}}}}]\n")).unwrap();
    world.kubeconfig = kubeconfig.display().to_string();

    world.service("web", &[config_map("web", "1")]);
    let _server = world.serve(".");
    eventually("it is applied", || world.value("web") == "1");
    world.towpath("suspend --project PROJECT --service web --reason incident").ok();
    world.kubectl(r#"patch configmap web -p {"data":{"value":"by-hand"}}"#).ok();
    eventually("the server knows", || world.record("dev.web")["status"]["sync"] == "Suspended");
    assert_eq!(world.value("web"), "by-hand");

    world.towpath("resume --project PROJECT").ok();
    eventually("drift is repaired again", || world.value("web") == "1");
}
