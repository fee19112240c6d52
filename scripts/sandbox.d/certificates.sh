# shellcheck shell=bash
# Keys and certificates, with only those options that macOS's LibreSSL has too.

make_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1"; }

# make_certificates FOLDER [,MORE_NAMES]: writes ca.crt, server.crt and server.key.
make_certificates() (
  cd "$1" || exit
  cat >openssl.cnf <<CONFIG
[req]
distinguished_name = subject
[subject]
[authority]
basicConstraints = critical,CA:TRUE
keyUsage = critical,keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical,CA:FALSE
keyUsage = critical,digitalSignature
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
subjectAltName = IP:127.0.0.1,DNS:localhost${2:-}
CONFIG
  make_key ca.key
  make_key server.key
  {
    openssl req -config openssl.cnf -x509 -sha256 -days 365 -extensions authority \
      -subj "/CN=Towpath sandbox ${1##*/} CA" -key ca.key -out ca.crt &&
      openssl req -config openssl.cnf -new -subj /CN=localhost -key server.key -out server.csr &&
      openssl x509 -req -sha256 -days 365 -extfile openssl.cnf -extensions server \
        -CA ca.crt -CAkey ca.key -set_serial 2 -in server.csr -out server.crt
  } 2>openssl.err || die_with_logs "openssl failed" openssl.err
  rm ca.key server.csr openssl.cnf openssl.err
)
